"""A stand-in for the kubelet: its PodResources service, version 1, over gRPC on a socket.

with Kubelet() as kubelet:
    kubelet.pods["search/chat-0"] = {"nvidia.com/gpu": ["GPU-…"]}   # from a device plugin
    kubelet.pods["search/tune"] = {"gpu.nvidia.com": ["gpu-0"]}     # from a DRA driver
"""

import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc


def _field(number, *parts):
    """Return text or a message in Protocol Buffers' encoding."""
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    size, length = len(body), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + body


def _devices(number, resource, ids):
    return _field(number, _field(1, resource), *(_field(2, each) for each in ids))


def _claim(driver, names):
    """A name with `=` is a CDI name, which is all that a kubelet gave before 1.31."""
    devices = (
        _field(1, _field(1, name))
        if "=" in name
        else _field(2, driver) + _field(3, "pool") + _field(4, name)
        for name in names
    )
    return _field(5, _field(2, "claim"), *(_field(4, each) for each in devices))


class Kubelet:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        self.socket = f"{self._folder.name}/kubelet.sock"
        self.pods = {}
        self.allocatable = None  # ids by resource; without them, the call is unimplemented
        self.calls = Counter()
        self.answering = threading.Event()
        self.answering.set()
        self._server = None

    def reply(self, method):
        if method == "GetAllocatableResources":
            return b"".join(_devices(1, *each) for each in self.allocatable.items())
        reply = b""
        for key, held in list(self.pods.items()):
            namespace, name = key.split("/")
            given = (_devices(2, k, v) if "/" in k else _claim(k, v) for k, v in held.items())
            container = _field(3, _field(1, "main"), *given)
            reply += _field(1, _field(1, name), _field(2, namespace), container)
        return reply

    def _answer(self, method, _request, context):
        self.calls[method] += 1
        self.answering.wait()
        if method != "List" and self.allocatable is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "unknown method")
        return self.reply(method)

    def start(self):
        methods = {
            name: grpc.unary_unary_rpc_method_handler(partial(self._answer, name))
            for name in ("List", "GetAllocatableResources")
        }
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        self._server = grpc.server(ThreadPoolExecutor(2), [service])
        self._server.add_insecure_port(f"unix:{self.socket}")
        self._server.start()
        return self

    def stop(self):
        self.answering.set()
        self._server.stop(None).wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()
