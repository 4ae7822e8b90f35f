"""The hosts that have reported, and their retirement."""

from collections import defaultdict
from collections.abc import Callable, Collection

import msgspec
from msgspec import Struct

from fleet_collector.ledger import streams
from fleet_collector.ledger.store import Ledger
from fleet_core.problems import Loss
from fleet_core.units import DAY
from fleet_cost.names import HostNames
from fleet_cost.terms import PREPAID, Placement
from fleet_cost.usage import Account, Series

FOLLOWED = "followed"  # in the `meta` table: up to when a followed Prometheus has seen any host

_SCRAPED_SILENCE, _SCRAPED_LAG = 120, 600


class Notice(Struct):
    """Something that intake did to a host's samples, and when it last did."""

    text: str
    time: float


class Details(Struct, omit_defaults=True):
    """What a host last said about itself, and why it was last refused."""

    site: str = ""
    rack: str = ""
    team: str = ""
    accelerators: dict[str, int] = {}  # by the driver's name
    problems: dict[str, str] = {}
    dropped: dict[str, int] = {}
    refusal: str = ""
    refused_at: float | None = None
    notices: dict[str, Notice] = {}  # by the name of the counter that rose
    scraped: float | None = None  # up to when a followed Prometheus has seen it
    labels: dict[str, str] = {}
    losses: dict[str, Loss] = {}  # by the source that cannot be read
    version: str = ""
    certificate_ends: float | None = None
    drained: bool = False
    resource_ids: tuple[str, ...] = ()  # its cloud's, the latest last

    def series(self, host: str) -> Series:
        """Return the host's own labels, to look up in the tables."""
        labels = tuple(sorted(pair for pair in self.labels.items() if pair[1]))
        return Series(host, self.site, self.rack, self.team, labels=labels)


class ListedHost(Struct):
    """A host as operators see it, with its labels after hosts.csv."""

    host: str
    site: str
    rack: str
    team: str
    state: str  # reporting, behind, silent or retired
    presence: str  # online, stopped or lost; empty if it never said
    accelerators: dict[str, int]
    prepaid: bool  # owned or committed, so it never retires by itself
    heard: float | None
    interval: float
    backlog: int
    problems: dict[str, str]
    dropped: dict[str, int]
    refusal: str
    refused_at: float | None
    notices: dict[str, Notice] = {}  # those of the last day
    labels: dict[str, str] = {}  # the user's own
    losses: dict[str, Loss] = {}  # what each source that cannot be read leaves unknown
    version: str | None = None  # of its agent: empty if that does not say, None without one
    certificate_ends: float | None = None
    drained: bool = False  # or cordoned


_decode = msgspec.json.Decoder(Details).decode


def details(ledger: Ledger, name: str) -> Details | None:
    """Return what is stored of a host."""
    row = ledger.db.execute("SELECT details FROM hosts WHERE name = ?", (name,)).fetchone()
    return _decode(row[0]) if row else None


def save(ledger: Ledger, name: str, news: Details) -> None:
    """Store a host's details."""
    ledger.db.execute(
        "INSERT INTO hosts VALUES (?, ?, '', NULL) "
        "ON CONFLICT DO UPDATE SET details = excluded.details",
        (name, msgspec.json.encode(news)),
    )


def set_presence(ledger: Ledger, name: str, state: str) -> None:
    """Store what a host's agent last said of its connection."""
    ledger.db.execute("UPDATE hosts SET presence = ? WHERE name = ?", (state, name))


def retire(ledger: Ledger, name: str) -> None:
    """Retire a host. It comes back by itself if it reports again."""
    ledger.db.execute("UPDATE hosts SET retired = ? WHERE name = ?", (ledger.clock(), name))


def retired_since(ledger: Ledger, time: float) -> list[str]:
    """Return the hosts that were retired at or after a time, and have not reported since."""
    query = (
        "SELECT name FROM hosts WHERE retired >= ? "
        "AND NOT EXISTS (SELECT 1 FROM streams WHERE host = name AND heard > retired)"
    )
    return [name for (name,) in ledger.db.execute(query, (time,))]


def listing(
    ledger: Ledger, *, heard_before: float | None = None, among: Callable[[str], bool] = bool
) -> list[ListedHost]:
    """Return every host by name, or only those not heard since a time, or with some names."""
    query = (
        "SELECT name, details, presence, retired, state, max(heard) FROM hosts "
        "LEFT JOIN streams ON host = name GROUP BY name "
        "HAVING ?1 IS NULL OR ifnull(max(heard), 0) < ?1"
    )
    tariffs, now = ledger.tariffs(), ledger.clock()
    found = []
    for name, stored, presence, retired, state, heard in ledger.db.execute(query, (heard_before,)):
        if not among(name):
            continue
        said = _decode(stored)
        stream = streams.decode(state) if state else streams.Stream("", "", 0)
        status = _state(stream, now)
        if said.scraped and said.scraped > (heard or 0) and status == "silent":
            heard, status = said.scraped, _scraped_state(said.scraped, ledger.get(FOLLOWED), now)
        if heard_before is not None and (heard is None or heard >= heard_before):
            continue
        series = said.series(name)
        place = tariffs.of(series, now).account
        accounts: dict[Account, int] = defaultdict(int)
        for kind, count in said.accelerators.items():  # a chip can have several names
            accounts[tariffs.of(series._replace(accelerator=kind), now).account] += count
        found.append(
            ListedHost(
                host=name,
                site=place.site,
                rack=place.rack,
                team=place.team,
                state="retired" if retired and retired >= (heard or 0) else status,
                presence=presence,
                accelerators={account.accelerator: count for account, count in accounts.items()},
                prepaid=any(account.plan in PREPAID for account in accounts),
                heard=heard,
                interval=stream.interval,
                backlog=stream.backlog,
                problems=said.problems,
                dropped=said.dropped,
                refusal=said.refusal,
                refused_at=said.refused_at,
                notices={k: v for k, v in said.notices.items() if abs(now - v.time) < DAY},
                labels=dict(place.labels),
                losses=said.losses,
                version=said.version if state else None,
                certificate_ends=said.certificate_ends,
                drained=said.drained,
            )
        )
    return found


def inventory(ledger: Ledger) -> dict[str, Series]:
    """Return the latest series of each host that has had accelerators."""
    query = "SELECT host, max(id) FROM series_in_use WHERE accelerator != '' GROUP BY host"
    return {host: ledger.series[number] for host, number in ledger.db.execute(query).fetchall()}


def resource_ids(ledger: Ledger) -> list[tuple[str, str]]:
    """Return each id that an agent has sent or a label has held, with its host."""
    query = """
        SELECT value, name FROM hosts, json_each(CAST(details AS TEXT), '$.resource_ids')
        UNION SELECT json_extract(value, '$[1]'), host FROM series_in_use, json_each(labels)
        WHERE json_extract(value, '$[0]') = 'resource_id'"""
    return ledger.db.execute(query).fetchall()


def never_reported(ledger: Ledger, sites: Collection[str], at: float) -> list[Placement]:
    """Return the rows of hosts.csv that hold at a time, and whose host no source has reported.

    With `sites`, other sites' rows are left out, since their hosts report to another collector.
    """
    rows = [row for row in ledger.tariffs().terms.placements if row.holds(at)]
    names = HostNames(row.host for row in rows)
    query = "SELECT host FROM series_in_use UNION SELECT host FROM streams"
    seen = {name for (host,) in ledger.db.execute(query) for name in names.matching(host)}
    latest = {row.host.casefold(): row for row in sorted(rows, key=lambda row: row.since)}
    unseen = (latest[name] for name in sorted(latest.keys() - seen))
    return [row for row in unseen if not sites or row.site in sites]


def _scraped_state(scraped: float, followed: float, now: float) -> str:
    """While the server is away its hosts are behind, since nothing shows that they are silent."""
    if followed - scraped > _SCRAPED_SILENCE:
        return "silent"
    return "behind" if now - followed > _SCRAPED_LAG else "reporting"


def _state(stream: streams.Stream, now: float) -> str:
    patience = stream.patience
    if now - stream.heard > patience:
        return "silent"
    # Acknowledgements are batched, so a short backlog is normal.
    late = stream.backlog * stream.interval > patience or now - stream.last_ms / 1000 > 2 * patience
    return "behind" if late else "reporting"
