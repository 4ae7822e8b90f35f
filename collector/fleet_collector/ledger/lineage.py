"""The ledger's id, which tags its InfluxDB entries and is renewed by each restore."""

import json
import secrets

from fleet_collector.ledger.store import Ledger
from fleet_core.logs import get_logger
from fleet_core.units import DAY, format_duration

log = get_logger(__name__)


def family(ledger: Ledger) -> str:
    """Return the part of the id that no restore changes."""
    return str(ledger.get("id")).partition("-")[0]


def new_id(ledger: Ledger) -> str:
    """Return an id of this ledger's family that nothing has used."""
    return f"{family(ledger)}-{secrets.token_hex(4)}"


def ancestors(ledger: Ledger) -> dict[str, int]:
    """Return each earlier id, with the last of its revisions that this ledger includes."""
    return dict(json.loads(ledger.get("ancestors", "{}")))


def renew(ledger: Ledger) -> None:
    """Give a restored ledger a new id, and have InfluxDB brought back into line with it."""
    earlier = ancestors(ledger) | {ledger.get("id"): ledger.get("revision", 0)}
    ledger.put("ancestors", json.dumps(earlier))
    ledger.put("id", new_id(ledger))
    ledger.put("restored", 1)
    ledger.put("renewed_at", ledger.clock())


def note_rollback(ledger: Ledger, evidence: str) -> None:
    """Treat as restored a ledger that turns out to be an older copy of itself."""
    log.error("the state folder was put back from an older copy", evidence=evidence)
    renew(ledger)
    ledger.put("rollback", json.dumps([ledger.clock(), evidence]))
    ledger.count({"state_rollbacks": 1})


def rollback(ledger: Ledger) -> str:
    """Describe a rollback that was noticed in the last day, if there was one."""
    time, evidence = json.loads(ledger.get("rollback", '[0, ""]'))
    if (age := abs(ledger.clock() - time)) >= DAY:
        return ""
    return (
        f"The state folder was put back from an older copy: {evidence}. It was treated as a "
        f"restore {format_duration(age)} ago, and lacks what was booked after the copy"
    )
