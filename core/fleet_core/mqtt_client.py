"""aiomqtt's client, with its socket read and written in batches.

aiomqtt wakes the loop three times for each message, and paho makes six system calls for it. Here
messages and their receipts bypass both, and paho gets the other packets. That takes private hooks,
so the supported versions of both are pinned to the ones that the tests have run.
"""

import logging
import ssl
import time
from collections.abc import Callable
from typing import Any

import aiomqtt
from paho.mqtt.enums import MQTTErrorCode

from fleet_core.mqtt_packets import PUBACK, PacketReader, publish_packet
from fleet_core.tls import end_date

# Mosquitto's default window. After this many messages more are probably held back, so do not rest.
_WINDOW = 20
_CHUNK_BYTES = 2**16  # over a TLS record, so that none is left half read where polling cannot see
_MOST_BYTES_AT_ONCE = 2**21


class Client(aiomqtt.Client):
    """After reading it rests for `rest` seconds, so that messages gather."""

    def __init__(
        self,
        *arguments: Any,
        deliver: Callable[[str, bytes], None],
        rest: float = 0.0,
        **options: Any,
    ) -> None:
        # paho only logs why it failed. Nothing is printed: the filter lets nothing through.
        logger = logging.Logger("mqtt", logging.ERROR)
        logger.addFilter(self._note)
        self._reason = ""
        self._rest = rest
        self._awaiting_room = False
        self._packets = PacketReader(deliver)
        self._unsent: list[bytes] = []
        super().__init__(*arguments, logger=logger, **options)
        self._receive = self._client._sock_recv
        self._client._sock_recv = self._pass_on  # type: ignore[method-assign]

    def send_unconfirmed(self, topic: str, payload: bytes) -> bool:
        """Queue a QoS 0 message, without waiting for it to be written."""
        if not self._unsent:
            self._loop.call_soon(self._send_unsent)
        self._unsent.append(publish_packet(topic, payload))
        return self._client.socket() is not None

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
        paho, received, ended = self._client, 0, False
        receipts: list[bytes] = []
        try:
            while received < _MOST_BYTES_AT_ONCE:
                if ended := not (chunk := self._receive(_CHUNK_BYTES)):
                    break
                received += len(chunk)
                paho._last_bytes_received = time.monotonic()
                receipts += self._packets.feed(chunk)
        except BlockingIOError:
            pass
        except OSError as error:
            self._reason, ended = f" ({error})", True
        self._queue_packets(receipts)
        while self._packets.others and sock.fileno() >= 0:
            paho.loop_read()
        if sock.fileno() < 0:
            return
        if ended:
            paho._loop_rc_handle(MQTTErrorCode.MQTT_ERR_CONN_LOST)
        elif self._rest and len(receipts) < _WINDOW:
            self._loop.remove_reader(sock.fileno())
            self._loop.call_later(self._rest, self._listen, sock)

    def _pass_on(self, bufsize: int) -> bytes:
        """Stand in for paho's socket."""
        others = self._packets.others
        if not (taken := bytes(others[:bufsize])):
            raise BlockingIOError
        del others[:bufsize]
        return taken

    def _send_unsent(self) -> None:
        unsent, self._unsent = self._unsent, []
        self._queue_packets(unsent)

    def _queue_packets(self, packets: list[bytes]) -> None:
        """To paho they are one PUBACK, which it writes in one call and then forgets."""
        if joined := b"".join(packets):
            self._client._packet_queue(PUBACK, joined, 0, 1)

    def _write(self, sock: Any) -> None:
        self._client.loop_write()
        if self._client.want_write() and sock.fileno() >= 0 and not self._awaiting_room:
            self._awaiting_room = True
            self._loop.add_writer(sock.fileno(), self._guarded, self._write, sock)
