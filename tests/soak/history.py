"""Two past months that commands change, and a model of what the books must then say.

The model is the manual's rules over a dict of rows. It shares no code with the product.
"""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from tests.soak import shim

TEAM = "history"
PRICE = 2.5
ROW = timedelta(minutes=20)  # so that rows cross the edges of quarter hours
_ROWS_A_MONTH = 3 * 72
_DEVICES = [(host, device) for host in ("past-1", "past-2") for device in (0, 1)]
_COLUMNS = "time,host,device,accelerator,utilization_pct,power_watts,team,workload"
_COLUMNS += ",input_tokens,output_tokens"


class Batch(NamedTuple):
    replaces: bool
    rows: dict  # by start, host and device: watts, input tokens and output tokens


class History:
    """The last three days of one month, which gets closed, and the first three of the next."""

    def __init__(self, fleet):
        self._collector = fleet.collector
        self._folder = fleet.folder / "commands"
        self._folder.mkdir()
        self._log = fleet.stack.enter_context((self._folder / "log").open("a"))
        self._control, env = shim.attach(
            fleet.library, fleet.collector.state_dir, self._folder / "control"
        )
        self._forker = fleet.stack.enter_context(
            subprocess.Popen(
                [sys.executable, Path(__file__).with_name("forker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | env | {"PYTHONSAFEPATH": "1"},
                text=True,
            )
        )
        self.edge = (datetime.now(UTC) - timedelta(days=200)).replace(
            day=1, hour=0, minute=0, second=0, microsecond=0
        )
        self.month = f"{self.edge - ROW:%Y-%m}"
        self.batches = {}  # by number, those that count
        self.listed = {}  # by number, what `imports list` last said
        self.closed = None  # the month's figures when it was closed
        self.archived_files = 0  # the most at any time
        self.endings = Counter()  # by command and ending
        self._writes = {}  # about how many each command makes

    def _execute(self, arguments, mishap=None, at=0):
        """Return a command's exit status. Its output is in the file `output`."""
        control = self._control
        control.full = control.writes = control.kill_at = control.full_at = 0
        if mishap:
            setattr(control, mishap, at)
        words = [*map(str, arguments), "--config", str(self._collector.config)]
        print("$", *words, *([mishap, at] if mishap else []), file=self._log, flush=True)
        print(
            json.dumps([str(self._folder / "output"), *words]), file=self._forker.stdin, flush=True
        )
        return int(self._forker.stdout.readline())

    def run(self, name, arguments, chance):
        """Run a command, which may be killed or find the disk full at any write.

        Return whether it succeeded.
        """
        control, mishap = (
            self._control,
            chance.choice([None, None, "kill_at", "kill_at", "full_at"]),
        )
        status = self._execute(arguments, mishap, chance.randint(1, self._writes.get(name, 100)))
        ending = "killed" if 0 < control.kill_at <= control.writes else "finished"
        ending = "disk full" if control.full else ending
        allowed = {"finished": [0], "killed": [-9], "disk full": [0, 1, 2]}[ending]
        assert status in allowed, f"{name} {ending} with status {status}; see {self._log.name}"
        self.endings[name, ending] += 1
        if ending == "finished":
            self._writes[name] = max(control.writes, self._writes.get(name, 2) // 2, 1)
        return status == 0

    def ask(self, *arguments):
        assert self._execute([*arguments, "--format", "json"]) == 0, f"see {self._log.name}"
        return json.loads((self._folder / "output").read_text())

    def new_file(self, lines):
        path = self._folder / f"{len(list(self._folder.glob('*.csv')))}.csv"
        path.write_text("\n".join([_COLUMNS, *lines]) + "\n")
        return path

    def draw_rows(self, chance, figures=range(60, 700)):
        """Return a file of up to two days, and its rows."""
        first = chance.randrange(-_ROWS_A_MONTH, _ROWS_A_MONTH - 2)
        starts = range(first, min(first + chance.randint(2, 144), _ROWS_A_MONTH))
        rows = {
            (self.edge + n * ROW, *device): tuple(chance.choice(figures) for _ in range(3))
            for n in starts
            for device in _DEVICES
        }
        lines = [
            f"{start:%FT%TZ},{host},{device},H100-SXM,50,{watts},{TEAM},batch,{fed},{made}"
            for (start, host, device), (watts, fed, made) in rows.items()
        ]
        return self.new_file(lines), rows

    def list_imports(self):
        """Bring `listed` up to date."""
        imports = self.ask("imports", "list")["imports"]
        self.listed = {
            each["batch"]: each for each in imports if "prometheus" not in each["format"]
        }

    def totals(self, wanted=lambda _: True):
        """Return the sums of the rows that count, of those whose start is `wanted`."""
        counted = {}
        ranked = sorted(self.batches, key=lambda n: n if self.batches[n].replaces else -n)
        for number in ranked:
            counted |= self.batches[number].rows
        rows = [row for (start, *_), row in counted.items() if wanted(start)]
        return {
            "device_seconds": len(rows) * ROW.seconds,
            "joules": sum(watts for watts, _, _ in rows) * ROW.seconds,
            "input_tokens": sum(fed for _, fed, _ in rows),
            "output_tokens": sum(made for _, _, made in rows),
        }

    def first_month(self):
        return self.totals(lambda start: start < self.edge)

    def check(self):
        """Compare each month's report with the model."""
        since, until = self.edge - timedelta(days=4), self.edge + timedelta(days=62)
        span = ("--since", f"{since:%F}", "--until", f"{until:%F}")
        report = self.ask("report", *span, "--by", "month")
        rows = {row["month"]: row for row in report["rows"]}
        first = self.first_month()
        wanted = {
            self.month: self.closed or first,
            f"{self.edge:%Y-%m}": self.totals(lambda start: start >= self.edge),
        }
        for month, truth in wanted.items():
            hours = truth["device_seconds"] / 3600
            figures = {"device_hours": hours, "cost": hours * PRICE}
            figures |= {"energy_kwh": truth["joules"] / 3.6e6}
            figures |= {kind: truth[kind] for kind in ("input_tokens", "output_tokens")}
            for name, figure in figures.items():
                _same(f"{name} of {month}", rows.get(month, {}).get(name), figure)
        late_seconds = first["device_seconds"] - wanted[self.month]["device_seconds"]
        _same("adjustments", report["total"]["adjustment_cost"], late_seconds / 3600 * PRICE)


def _same(what, reported, truth):
    close = math.isclose(reported or 0, truth, rel_tol=1e-9, abs_tol=1e-6)
    assert close, f"the report gives {reported} for {what}, and the truth is {truth}"
