"""Reads a Modbus TCP device that stores each value as a 32-bit float in two input registers."""

import asyncio

from pymodbus.client import AsyncModbusTcpClient
from pymodbus.exceptions import ModbusException


async def read(host, registers, port=502, device=1, poll_interval=1.0):
    """Yield a reading every `poll_interval` seconds.

    `registers` maps each column to its register address. After an OSError, cofit calls this function again.
    """
    async with AsyncModbusTcpClient(host, port=port, reconnect_delay=0) as client:
        while True:
            yield {column: await _read_float(client, address, device) for column, address in registers.items()}
            await asyncio.sleep(poll_interval)


async def _read_float(client, address, device):
    try:
        response = await client.read_input_registers(address, count=2, device_id=device)
    except ModbusException as error:
        raise ConnectionError(error) from None
    if response.isError():
        raise OSError(f"register {address}: {response}")
    return client.convert_from_registers(response.registers, client.DATATYPE.FLOAT32)
