"""The two packets of MQTT 3.1.1 that a collector handles thousands of each second."""

from collections.abc import Callable, Iterator

PUBACK = 0x40
_PUBLISH, _QOS_1, _KIND_AND_QOS_2 = 0x30, 0x02, 0xF4
_PUBACK_HEADER = bytes((PUBACK, 2))
_LONGEST_HEADER = 5


def publish_packet(topic: str, payload: bytes) -> bytes:
    """Return a message at QoS 0."""
    name = topic.encode()
    header, left = [_PUBLISH], 2 + len(name) + len(payload)
    while left > 0x7F:
        header.append(left & 0x7F | 0x80)
        left >>= 7
    return bytes((*header, left, *divmod(len(name), 256))) + name + payload


class PacketReader:
    """Cuts a stream into packets. It delivers messages, and keeps other packets in `others`."""

    def __init__(self, deliver: Callable[[str, bytes], None]) -> None:
        self._deliver = deliver
        self._unread: list[bytes] = []
        self._missing = 0  # the bytes that the next packet is known to lack
        self.others = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Deliver the messages that some more bytes complete, and yield each one's receipt.

        That of a message at QoS 0 is empty. Raises ConnectionError if the stream is not MQTT.
        """
        self._unread.append(chunk)
        self._missing -= len(chunk)
        if self._missing > 0:
            return
        data, at = b"".join(self._unread), 0
        while True:
            body, end = _bounds(data, at)
            if end > len(data):
                break
            kind = data[at]
            if kind & _KIND_AND_QOS_2 == _PUBLISH:
                named = body + 2 + int.from_bytes(data[body : body + 2])
                start = named + (kind & _QOS_1)  # which is also the length of its id
                if start > end:
                    raise ConnectionError("the broker sent a message shorter than its topic")
                self._deliver(data[body + 2 : named].decode(errors="replace"), data[start:end])
                yield _PUBACK_HEADER + data[named:start] if kind & _QOS_1 else b""
            else:
                self.others += data[at:end]
            at = end
        self._unread, self._missing = [data[at:]], end - len(data)


def _bounds(data: bytes, at: int) -> tuple[int, int]:
    """Return where a packet's body starts and ends, or ends at the least if its header is cut."""
    length = shift = 0
    for byte in data[at + 1 : at + _LONGEST_HEADER]:
        length |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            body = at + 1 + shift // 7
            return body, body + length
    if len(data) >= at + _LONGEST_HEADER:
        raise ConnectionError("the broker sent a packet whose length has over four bytes")
    return len(data), len(data) + 1
