"""A Link over MQTT that reconnects by itself."""

import asyncio
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import aiomqtt

from fleet_core.backoff import Backoff
from fleet_core.logs import get_logger
from fleet_core.mqtt_client import Client
from fleet_core.tls import client_context
from fleet_core.transport import Listener

log = get_logger(__name__)

_DEADLINE_SECONDS = 10
_KEEPALIVE_SECONDS = 30


@dataclass(frozen=True)
class Broker:
    """Where and how to connect. `MqttSettings.broker` builds one from configuration."""

    host: str
    port: int
    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    username: str | None = None
    password: str | None = None

    @classmethod
    def from_url(cls, url: str) -> "Broker":
        """Return the broker at an mqtt:// or mqtts:// address."""
        parts = urlsplit(url)
        tls = parts.scheme == "mqtts"
        return cls(
            host=parts.hostname or "",
            port=parts.port or (8883 if tls else 1883),
            tls=tls,
            username=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
        )

    def __repr__(self) -> str:
        return f"{'mqtts' if self.tls else 'mqtt'}://{self.host}:{self.port}"


class MqttLink:
    """One MQTT client.

    With `persistent`, the broker queues messages for `client_id` while it is away. `will` is a
    topic and payload that the broker publishes if the connection breaks. `rest` is how long
    incoming messages may gather, which saves a busy subscriber most of its wake-ups.
    """

    def __init__(
        self,
        broker: Broker,
        client_id: str,
        *,
        persistent: bool = False,
        will: tuple[str, bytes] | None = None,
        rest: float = 0.0,
    ) -> None:
        self._broker = broker
        self._client_id = client_id
        self._persistent = persistent
        self._rest = rest
        self._will = aiomqtt.Will(*will, qos=1) if will else None
        self._client: Client | None = None
        self.last_error: str | None = None
        self.certificate_ends: float | None = None  # the broker's, at the last connection

    @property
    def connected(self) -> bool:
        """Whether the link is up."""
        return self._client is not None

    async def run(self, filters: Sequence[str], listener: Listener) -> None:
        """Stay connected and subscribed until cancelled."""
        backoff = Backoff()
        while True:
            began = time.monotonic()
            try:
                await self._session(filters, listener)
            except (aiomqtt.MqttError, OSError) as error:
                self.last_error = str(error) or type(error).__name__
            # aiomqtt can turn a cancellation into its own error while it disconnects.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
            if time.monotonic() - began > 3 * _DEADLINE_SECONDS:
                backoff.reset()
            delay = backoff.next()
            log.warning(
                "broker unreachable",
                broker=repr(self._broker),
                error=self.last_error,
                retry_in=round(delay, 1),
            )
            await asyncio.sleep(delay)

    async def publish(self, topic: str, payload: bytes, *, qos: int = 1) -> bool:
        """Send a message. Return False if the broker did not take it in time."""
        if self._client is None:
            return False
        if qos == 0:
            return self._client.send_unconfirmed(topic, payload)
        try:
            await self._client.publish(topic, payload, qos=qos)
        except aiomqtt.MqttError:
            return False
        return True

    async def _session(self, filters: Sequence[str], listener: Listener) -> None:
        async with self._new_client(listener) as client:
            for wanted in filters:
                (code,) = await client.subscribe(wanted, qos=1)
                if getattr(code, "is_failure", False):
                    raise aiomqtt.MqttError(f"the broker refused {wanted}; check its ACL")
            self._client, self.last_error = client, None
            self.certificate_ends = client.peer_certificate_ends()
            try:
                log.info("broker connected", broker=repr(self._broker))
                listener.on_connect()
                await anext(client.messages)  # yields nothing, and raises when the link breaks
            finally:
                self._client = None

    def _new_client(self, listener: Listener) -> Client:
        broker, context = self._broker, None
        if broker.tls:
            # Read at each connection, so that a renewed certificate needs no restart.
            context = client_context(broker.ca_file, broker.cert_file, broker.key_file)
        return Client(
            broker.host,
            broker.port,
            username=broker.username,
            password=broker.password,
            identifier=self._client_id,
            clean_session=not self._persistent,
            will=self._will,
            tls_context=context,
            keepalive=_KEEPALIVE_SECONDS,
            timeout=_DEADLINE_SECONDS,
            deliver=listener.on_message,
            rest=self._rest,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )
