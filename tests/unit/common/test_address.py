"""Parsing of TCP addresses."""

import pytest

from cofit.common.address import Address
from cofit.common.errors import InputError


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("tcp://10.0.0.1:7", ("10.0.0.1", 7)),
        ("localhost:7", ("127.0.0.1", 7)),
        ("broker", ("broker", 5570)),
        ("tcp://*:*", ("0.0.0.0", 0)),
        ("tcp://[::1]:7", ("::1", 7)),
    ],
)
def test_address_is_parsed_and_round_trips(text, address):
    assert Address.from_string(text, 5570) == address == Address.from_string(str(Address(*address)))


@pytest.mark.parametrize("text", ["", "ipc:///tmp/x", "tcp://host:port", "tcp://host:70000", "tcp://host/path"])
def test_invalid_address_is_rejected(text):
    with pytest.raises(InputError, match="not an address"):
        Address.from_string(text)
