"""A ledger to import into, and files to import."""

from datetime import UTC, datetime

from fleet_collector.app.imports import Importer, unknown_accelerators
from fleet_collector.ingest.files.merge import book_file
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.files.telemetry import open_telemetry
from fleet_collector.ledger import batches, queries
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_cost.usage import AMOUNT_FIELDS, NOTHING

START = 1_772_323_200  # 2026-03-01
COLUMNS = (
    "time,host,device,accelerator,utilization_pct,power_watts,memory_used_mib,host_watts,"
    "workload,model,team,input_tokens,output_tokens,requests"
)
PRICES = "accelerator,price,per\nH100-SXM,2,device-hour\nL4,6,host-hour\n"


def row(seconds, device=0, **cells):
    time = datetime.fromtimestamp(START + seconds, UTC).isoformat()
    given = {"time": time, "host": "a", "device": device, "accelerator": "H100-SXM"}
    given |= {"utilization_pct": 50} | cells
    return ",".join("" if given.get(n) is None else str(given[n]) for n in COLUMNS.split(","))


def minutes(first, last, devices=(0,), **cells):
    return [
        row(60 * minute, device, **cells) for minute in range(first, last) for device in devices
    ]


class Books:
    def __init__(self, folder, prices=PRICES):
        self.folder = folder
        (folder / "prices.csv").write_text(prices)
        self.settings = CollectorSettings(state_dir=folder / "state", prices=folder / "prices.csv")
        self.tables = self.settings.tables()
        self.ledger = Ledger.open(folder / "state")
        self.ledger.db.execute("PRAGMA synchronous = OFF")
        self.warnings = []

    def take(self, content, **options):
        """Import a file's text, or rows under the usual header."""
        path = self.folder / "rows.csv"
        path.write_text(content if isinstance(content, str) else "\n".join([COLUMNS, *content]))
        with (
            open_telemetry(path, self.tables.catalogue, Options(**options)) as self.telemetry,
            batches.whole_or_not(self.ledger, "rows.csv", "", self.tables.terms) as batch,
        ):
            outcome = book_file(self.telemetry, self.ledger, batch)
        change = Importer(self.settings).finish(self.ledger, batch)
        unknown = unknown_accelerators(self.tables, (s.accelerator for s in self.telemetry.labels))
        self.warnings = [*self.telemetry.warnings, *unknown, *change.warnings]
        return outcome

    def by(self, *dimensions, since=0, until=2**31):
        totals = queries.totals(self.ledger, since, until, dimensions)
        return {key: _named(amounts) for key, amounts in totals.items()}

    def total(self, **limits):
        return self.by(**limits).get((), _named(NOTHING))


def _named(amounts):
    named = dict(zip(AMOUNT_FIELDS, amounts, strict=True))
    seconds = named["busy_s"] + named["idle_s"] + named["unobserved_s"]
    return named | {"cost": sum(amounts[:3]), "hours": seconds / 3600}
