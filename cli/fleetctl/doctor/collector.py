"""Checks of a collector's files, its ledger, its broker and InfluxDB."""

import contextlib
import time
from collections.abc import Callable

from fleet_agent.threads import Lane
from fleet_collector.alerting.rules import checked_rules
from fleet_collector.analysis import self_monitoring
from fleet_collector.influx.server import InfluxError, InfluxServer
from fleet_collector.ledger import lineage, logins
from fleet_collector.ledger.store import Ledger
from fleet_collector.notify.receivers import build_receivers
from fleet_collector.settings import CollectorSettings, InfluxSettings
from fleet_collector.views.status import is_running
from fleet_core.errors import InputError
from fleet_core.settings import read_secret
from fleet_core.text import plural
from fleet_core.topics import Origin
from fleet_rules.ruleset import load_rules
from fleetctl.doctor.broker import check_link
from fleetctl.doctor.checks import (
    READABLE,
    Check,
    check_certificates,
    check_state_dir,
    from_message,
)
from fleetctl.doctor.prometheus import check_prometheus
from fleetctl.doctor.sites import check_sites

_START = "start it with `systemctl start fleetctl-collector`; if it runs, see its log"
_EDIT = "correct the file"


async def check_collector(settings: CollectorSettings, timeout: float) -> list[Check]:
    """Check everything that the collector reads or talks to. Nothing is changed."""
    running, *history = _guarded("ledger", READABLE, lambda: _ledger(settings))
    if running.status == "ok":
        detail = "no answer, as is right if the broker's ACL keeps the collector from publishing"
        silence = Check("round trip", "warning", detail, "run `fleetctl doctor` on an agent's host")
    else:
        silence = Check("round trip", "failed", f"no acknowledgement in {timeout:g}s", _START)
    origin = Origin(next(iter(settings.sites_served), ""), "fleetctl-doctor")
    return [
        check_state_dir(settings.state_dir),
        running,
        *history,
        *_guarded("tables", _EDIT, lambda: _tables(settings)),
        *_guarded("rules", _EDIT, lambda: _rules(settings)),
        *_guarded("notify", READABLE, lambda: _receivers(settings)),
        *_guarded("API token", READABLE, lambda: _token(settings)),
        *check_certificates(settings.certificates()),
        *(
            await check_link(settings.mqtt, origin, timeout, silence)
            if settings.uses_broker
            else ()
        ),
        *await check_prometheus(settings, timeout),
        *await check_sites(settings, timeout),
        await _influx(settings.influxdb, timeout),
    ]


def _guarded(name: str, fix: str, check: Callable[[], list[Check]]) -> list[Check]:
    try:
        return check()
    except InputError as error:
        return [from_message(name, "failed", str(error), fix)]


def _ledger(settings: CollectorSettings) -> list[Check]:
    with contextlib.closing(Ledger.read(settings.state_dir)) as ledger:
        checks = [_writer(settings, ledger)]
        if rollback := lineage.rollback(ledger):
            fix = "import the missing time, or restore a later backup if there is one"
            checks.append(Check("history", "warning", rollback, fix))
        if files := ledger.archive.files():
            faults = ledger.archive.faults(files, read=True)
            checks.append(
                from_message("archive", "failed", faults[0], "run fleetctl archive verify")
                if faults
                else Check("archive", "ok", f"{plural(len(files), 'file')} as they were written")
            )
    return checks


def _writer(settings: CollectorSettings, ledger: Ledger) -> Check:
    beat = self_monitoring.heartbeat(ledger)
    if beat is None or not is_running(beat, time.time()):
        return Check("ledger", "warning", "no collector is writing to it", _START)
    if beat.health.ledger_error:
        fix = f"check the free space and the permissions of {settings.state_dir}"
        return Check("ledger", "failed", beat.health.ledger_error, fix)
    return Check("ledger", "ok", "a collector is writing to it")


def _tables(settings: CollectorSettings) -> list[Check]:
    doubts = [from_message("tables", "warning", text, _EDIT) for text in settings.tables().warnings]
    own = settings.prices or settings.capacity
    return doubts or [Check("tables", "ok", "your prices" if own else "list prices")]


def _rules(settings: CollectorSettings) -> list[Check]:
    ruleset = load_rules(settings.rules, settings.rules_encoding)
    # Labels can be checked only against sound tables, whose faults have a check of their own.
    if not any(each.status == "failed" for each in _guarded("", "", lambda: _tables(settings))):
        with Ledger.read(settings.state_dir) as ledger:
            checked_rules(settings, settings.tables(), ledger)
    if warning := ruleset.warning(settings.rules):
        return [from_message("rules", "warning", warning, _EDIT)]
    count = plural(len(ruleset.rules), "rule")
    return [Check("rules", "ok", f"{count} from {settings.rules or 'the shipped set'}")]


def _receivers(settings: CollectorSettings) -> list[Check]:
    if receivers := build_receivers(settings.notify, settings.links):
        detail = f"{plural(len(receivers), 'receiver')}; `fleetctl alerts test` sends a page"
        return [Check("notify", "ok", detail)]
    return [Check("notify", "warning", "alerts reach nobody", "add a [[notify]] table")]


def _token(settings: CollectorSettings) -> list[Check]:
    token = read_secret(settings.token, settings.token_file, "token_file")
    named = sum(each.works(time.time()) for each in logins.tokens(settings.state_dir).values())
    found = ["set"] * bool(token) + [plural(named, "named token")] * bool(named)
    return [Check("API token", "ok", ", and ".join(found))] if found else []


async def _influx(settings: InfluxSettings | None, timeout: float) -> Check:
    if settings is None:
        return Check("InfluxDB", "skipped", "not configured; only Grafana needs it")
    with contextlib.closing(Lane("influx")) as lane:
        try:
            return await lane.call_within(timeout, _try_influx, settings)
        except InputError as error:
            return from_message("InfluxDB", "failed", str(error), READABLE)
        except TimeoutError:
            fix = "check influxdb.url and the firewall"
            return Check("InfluxDB", "failed", f"no answer in {timeout:g}s", fix)


def _try_influx(settings: InfluxSettings) -> Check:
    with contextlib.closing(InfluxServer(settings)) as server:
        try:
            major, minor = server.version()
        except InfluxError as error:
            return _influx_failure(error)
        name = f"version {major}.{minor}" if major else "a compatible server"
        try:
            server.check_name()
        except InfluxError as error:
            return from_message("InfluxDB", "failed", str(error), "")
        try:
            # A write of no points tests the login and the database, and stores nothing.
            server.write(b"\n", raw=False)
        except InfluxError as error:
            if error.status == 404:
                fix = "start the collector, which creates it if its login may; or create it"
                return Check(
                    "InfluxDB", "warning", f"no database {settings.database}: {error}", fix
                )
            if error.status != 400:  # some versions object to the emptiness, once they let it in
                return _influx_failure(error)
    return Check("InfluxDB", "ok", f"{name} takes writes to {settings.database}")


def _influx_failure(error: InfluxError) -> Check:
    if error.status in (401, 403):
        fix = "give influxdb.token_file, or username and password_file, a login that may write"
    elif "CERTIFICATE" in str(error):
        fix = "set influxdb.ca_file to the authority that signed the server's certificate"
    else:
        fix = "start InfluxDB, or correct influxdb.url"
    return Check("InfluxDB", "failed", str(error), fix)
