"""Reads a serial device that sends one line, such as "21.5,48", per reading."""

import serial


def read(port, fields, baud=9600):
    """Yield each line from `port` as a dictionary of `fields`. After a disconnect, cofit calls this function again."""
    with serial.serial_for_url(port, baud) as device:
        device.readline()  # discard the first line, which may have started before the port was opened
        while True:
            cells = device.readline().decode(errors="replace").strip().split(",")
            if len(cells) == len(fields):
                yield dict(zip(fields, cells, strict=True))
