"""One gRPC call without arguments over a Unix socket. grpcio would add a fifth to the agent."""

import socket
import time
from pathlib import Path

from h2 import events
from h2.connection import H2Connection
from h2.exceptions import H2Error

_MAX_BYTES = 16 * 2**20
_EMPTY_MESSAGE = bytes(5)  # a message starts with a flag for compression, and its length


def call(path: Path, method: str, timeout: float) -> tuple[str, bytes]:
    """Return gRPC's status, which is `0` for success, and the reply. Raise OSError without one."""
    deadline, connection = time.monotonic() + timeout, H2Connection()
    request = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    request |= {"content-type": "application/grpc", "te": "trailers"}
    connection.initiate_connection()
    connection.send_headers(1, list(request.items()))
    connection.send_data(1, _EMPTY_MESSAGE, end_stream=True)
    reply = bytearray()
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(timeout)
        channel.connect(str(path))
        while (left := deadline - time.monotonic()) > 0:
            channel.settimeout(left)
            channel.sendall(connection.data_to_send())
            if not (received := channel.recv(2**16)) or len(reply) > _MAX_BYTES:
                raise ConnectionError("it broke off, or said too much")
            try:
                happened = connection.receive_data(received)
            except H2Error:
                raise ConnectionError("it does not speak gRPC") from None
            for event in happened:
                if isinstance(event, events.DataReceived):
                    reply += event.data
                    connection.acknowledge_received_data(event.flow_controlled_length, 1)
                elif status := dict(getattr(event, "headers", ())).get(b"grpc-status"):
                    return status.decode(errors="replace"), bytes(reply[len(_EMPTY_MESSAGE) :])
    raise TimeoutError("timed out")
