"""Putting samples into a real Prometheus or VictoriaMetrics, over the remote-write protocol."""

from urllib.request import Request

import numpy

from tests.support.servers import open_url

_HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}


def _varint(number):
    low = bytes([number & 127 | 128 * (number > 127)])
    return low + _varint(number >> 7) if number > 127 else low


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _samples(seconds, values):
    """Return `Sample` messages, which all take 18 bytes since their times take six."""
    millis = numpy.rint(numpy.asarray(seconds, float) * 1000).astype("int64")
    table = numpy.empty((len(millis), 18), "uint8")
    table[:, :3], table[:, 11] = (0x12, 16, 0x09), 0x10
    table[:, 3:11] = (numpy.zeros(len(millis)) + values).astype("<f8").view("uint8").reshape(-1, 8)
    table[:, 12:] = millis[:, None] >> 7 * numpy.arange(6) & 127 | 128
    table[:, 17] &= 127
    return table.tobytes()


def write(url, series):
    """Store some (name, labels, times in seconds, values). One value stands for all times."""
    messages = []
    for name, labels, times, values in series:
        pairs = sorted((k, str(v)) for k, v in (labels | {"__name__": name}).items() if v != "")
        head = b"".join(_field(1, _field(1, k.encode()) + _field(2, v.encode())) for k, v in pairs)
        messages.append(_field(1, head + _samples(times, values)))
    body = b"".join(messages)
    # Snappy lets a block be a single literal.
    block = _varint(len(body)) + b"\xfc" + (len(body) - 1).to_bytes(4, "little") + body
    open_url(Request(f"{url}/api/v1/write", block, _HEADERS), timeout=200).close()
