"""What our MQTT client adds to aiomqtt's."""

import asyncio
import socket

import pytest

from fleet_core.mqtt_client import Client
from fleet_core.mqtt_packets import PacketReader, publish_packet

# As MQTT 3.1.1 lays them out: a PUBLISH to a/b with id 10, its PUBACK, and a PINGRESP.
PUBLISH, PUBACK, PINGRESP = b"\x32\x09\0\3a/b\0\x0ahi", b"\x40\2\0\x0a", b"\xd0\0"


async def test_a_socket_that_closes_before_it_is_watched_raises_nothing_on_the_loop():
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    client = Client("127.0.0.1", deliver=print)
    with socket.socket() as sock:
        client._on_socket_register_write(client._client, None, sock)
    await asyncio.sleep(0)
    assert errors == []


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 1000, 10**6])
def test_packets_are_the_same_wherever_the_stream_is_cut(chunk):
    # With the topic, these lie on each side of where the length needs another byte.
    sent = [("é/x", b"z" * size) for size in (0, 121, 122, 16_377, 16_378)]
    stream = PINGRESP + PUBLISH + b"".join(publish_packet(*each) + PUBACK for each in sent)
    delivered = []
    reader = PacketReader(lambda *message: delivered.append(message))
    receipts = [r for at in range(0, len(stream), chunk) for r in reader.feed(stream[at:][:chunk])]
    assert delivered == [("a/b", b"hi"), *sent]
    assert (b"".join(receipts), reader.others) == (PUBACK, PINGRESP + PUBACK * len(sent))


def test_a_length_is_written_as_the_standard_has_it():
    assert publish_packet("a", bytes(318))[:6] == b"\x30\xc1\x02\0\1a"


@pytest.mark.parametrize("stream", [b"\x30\xff\xff\xff\xff\x01", b"\x32\x03\0\1a", b"\x30\0"])
def test_a_stream_that_is_not_mqtt_breaks_the_link(stream):
    with pytest.raises(ConnectionError, match="the broker sent"):
        list(PacketReader(print).feed(stream))
