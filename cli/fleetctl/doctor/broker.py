"""The broker, a round trip to the collector, and the difference between their clocks."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from fleet_core import topics
from fleet_core.errors import InputError
from fleet_core.messages import DECODE_ERRORS, VERSION, Probe, decode_ack, encode
from fleet_core.mqtt import MqttLink
from fleet_core.settings import MqttSettings
from fleet_core.topics import Origin
from fleet_core.units import format_duration
from fleetctl.doctor.checks import READABLE, Check, check_certificates, from_message

_RESEND_SECONDS = 2
_SKEW_WARNING_SECONDS = 2
_SKEW_FAILURE_SECONDS = 60
# By a word of the error, in order.
_FIXES = {
    "certificate verify": "set mqtt.ca_file to the authority that signed the broker's certificate, "
    "and use the name on it in mqtt.url",
    "authori": "check mqtt.username and the password, or the client certificate",
    "password": "check mqtt.username and the password",
    "acl": "allow this client its topics in the broker's ACL",
    "connection refused": "start the broker, or correct the host and port in mqtt.url",
    "name": "correct the host in mqtt.url, or this host's DNS",
    "": "check mqtt.url (mqtts:// for a TLS port), the client certificate and the firewall",
}


class _Prober:
    """Listens for the answer to a probe."""

    def __init__(self) -> None:
        self.epoch = f"doctor-{os.urandom(6).hex()}"
        self.answer: tuple[float, float] | None = None  # the collector's clock, and ours

    def on_connect(self) -> None:
        pass

    def on_message(self, topic: str, payload: bytes) -> None:
        with contextlib.suppress(*DECODE_ERRORS):
            ack = decode_ack(payload)
            if ack.epoch == self.epoch and not self.answer:
                self.answer = ack.now_ms / 1000, time.time()


async def check_link(
    mqtt: MqttSettings, origin: Origin, timeout: float, silence: Check
) -> list[Check]:
    """Connect, and send a probe as `origin`. `silence` is the verdict if no answer comes."""
    try:
        broker = mqtt.broker()
    except InputError as error:
        return _without_broker(from_message("broker", "failed", str(error), READABLE))
    prober = _Prober()
    # An id of its own, since the broker would disconnect a daemon that had the same one.
    link = MqttLink(broker, f"fleetctl-{prober.epoch}")
    running = asyncio.create_task(link.run([topics.topic(origin, topics.ACKS)], prober))
    try:
        await _until(lambda: link.connected or link.last_error, timeout)
        if not link.connected:
            cause = link.last_error or "no answer"
            fix = next(fix for word, fix in _FIXES.items() if word in cause.lower())
            return _without_broker(Check("broker", "failed", f"{broker}: {cause}", fix))
        trip = await _round_trip(link, prober, origin, timeout)
        ends = {"the broker's": link.certificate_ends} if link.certificate_ends else {}
        return [
            Check("broker", "ok", str(broker)),
            *check_certificates(ends),
            *(trip or [silence, _skipped("clock")]),
        ]
    finally:
        running.cancel()
        await asyncio.wait([running], timeout=timeout)


def check_clock(collector_time: float, sent: float, received: float) -> Check:
    """Judge the skew. The collector read its clock at some moment between `sent` and `received`."""
    ahead = max(0.0, sent - collector_time) + min(0.0, received - collector_time)
    if abs(ahead) <= _SKEW_WARNING_SECONDS:
        return Check("clock", "ok", f"within {_SKEW_WARNING_SECONDS}s of the collector's")
    way = "ahead of" if ahead > 0 else "behind"
    return Check(
        "clock",
        "failed" if abs(ahead) > _SKEW_FAILURE_SECONDS else "warning",
        f"{format_duration(abs(ahead))} {way} the collector's",
        "run NTP on both hosts, as with `timedatectl set-ntp true`",
    )


async def _round_trip(
    link: MqttLink, prober: _Prober, origin: Origin, timeout: float
) -> list[Check]:
    probe = encode(Probe(v=VERSION, epoch=prober.epoch, probe=True))
    sent, until = time.time(), time.monotonic() + timeout
    while not prober.answer and (left := until - time.monotonic()) > 0:
        await link.publish(topics.topic(origin, topics.SAMPLES), probe)
        await _until(lambda: prober.answer, min(left, _RESEND_SECONDS))
    if not prober.answer:
        return []
    collector_time, received = prober.answer
    return [
        Check("round trip", "ok", f"the collector answered in {(received - sent) * 1000:.0f} ms"),
        check_clock(collector_time, sent, received),
    ]


async def _until(condition: Callable[[], object], seconds: float) -> None:
    until = time.monotonic() + seconds
    while not condition() and time.monotonic() < until:  # noqa: ASYNC110
        await asyncio.sleep(0.02)


def _skipped(name: str, needs: str = "the collector's answer") -> Check:
    return Check(name, "skipped", f"needs {needs}")


def _without_broker(failure: Check) -> list[Check]:
    return [failure, _skipped("round trip", "the broker"), _skipped("clock")]
