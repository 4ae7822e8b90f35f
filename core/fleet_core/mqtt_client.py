"""aiomqtt's client, with its socket read and written in batches.

aiomqtt wakes the loop three times for each message. This replaces its socket callbacks, which are
private, so the supported versions are pinned to the ones that the tests have run.
"""

import contextlib
import logging
import select
import socket
import ssl
from collections.abc import Callable
from typing import Any

import aiomqtt

from fleet_core.tls import end_date

# Mosquitto's default window. After this many packets more are probably held back, so do not rest.
_WINDOW = 20
_MOST_PACKETS_AT_ONCE = 500


class Client(aiomqtt.Client):
    """After reading it rests for `rest` seconds, so that messages gather."""

    def __init__(self, *arguments: Any, rest: float = 0.0, **options: Any) -> None:
        # paho only logs why it failed. Nothing is printed: the filter lets nothing through.
        logger = logging.Logger("mqtt", logging.ERROR)
        logger.addFilter(self._note)
        self._reason = ""
        self._rest = rest
        self._awaiting_room = False
        super().__init__(*arguments, logger=logger, **options)

    def send_unconfirmed(self, topic: str, payload: bytes) -> bool:
        """Queue a QoS 0 message, without waiting for it to be written."""
        return not self._client.publish(topic, payload).rc

    def peer_certificate_ends(self) -> float | None:
        """Return when the broker's certificate ends, or None without TLS."""
        channel = self._client.socket()
        der = channel.getpeercert(True) if isinstance(channel, ssl.SSLSocket) else None
        return end_date(der) if der else None

    def _note(self, record: logging.LogRecord) -> bool:
        self._reason = f" ({record.getMessage()})"
        return False

    def _on_disconnect(self, *arguments: Any, **options: Any) -> None:
        # TLS 1.3 refuses a client's certificate by hanging up. aiomqtt would wait out its timeout.
        if not self._connected.done():
            fix = "check mqtt.url, and that the broker accepts this client's certificate"
            refusal = aiomqtt.MqttError(f"the broker hung up{self._reason}; {fix}")
            self._connected.set_exception(refusal)
        super()._on_disconnect(*arguments, **options)

    def _on_socket_open(self, client: Any, userdata: Any, sock: Any) -> None:
        super()._on_socket_open(client, userdata, sock)
        self._loop.call_soon_threadsafe(self._listen, sock)

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        self._loop.call_soon_threadsafe(self._guarded, self._write, sock)

    def _on_socket_unregister_write(self, client: Any, userdata: Any, sock: Any) -> None:
        if self._awaiting_room:
            self._awaiting_room = False
            self._loop.remove_writer(sock.fileno())

    def _listen(self, sock: Any) -> None:
        if sock.fileno() >= 0:
            self._loop.add_reader(sock.fileno(), self._guarded, self._read, sock)

    def _guarded(self, action: Callable[[Any], None], sock: Any) -> None:
        try:
            if sock.fileno() >= 0:
                action(sock)
        except Exception as error:
            if not self._disconnected.done():
                self._disconnected.set_exception(error)

    def _read(self, sock: Any) -> None:
        poll = select.poll()
        poll.register(sock, select.POLLIN)
        decrypted = getattr(sock, "pending", bool)  # TLS may hold bytes that poll cannot see
        packets = 0
        while not packets or decrypted() or (packets < _MOST_PACKETS_AT_ONCE and poll.poll(0)):
            packets += 1
            if self._client.loop_read() or sock.fileno() < 0:
                return
        if self._rest and packets < _WINDOW:
            self._loop.remove_reader(sock.fileno())
            self._loop.call_later(self._rest, self._listen, sock)

    def _write(self, sock: Any) -> None:
        paho = self._client
        # Nobody waits for a QoS 0 message, and paho's report of one costs more than sending it.
        on_publish, paho.on_publish = paho.on_publish, None
        _cork(sock, True)
        try:
            paho.loop_write()
        finally:
            _cork(sock, False)
            paho.on_publish = on_publish
        if paho.want_write() and sock.fileno() >= 0 and not self._awaiting_room:
            self._awaiting_room = True
            self._loop.add_writer(sock.fileno(), self._guarded, self._write, sock)


def _cork(sock: socket.socket, on: bool) -> None:
    """Hold small packets back until all are written, so that they leave as one segment."""
    with contextlib.suppress(OSError, AttributeError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)
