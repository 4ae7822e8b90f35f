"""What Grafana does to a dashboard's queries before InfluxDB sees them."""

import json
import re

from tests.support.processes import REPO

DASHBOARDS = {
    path.stem: json.loads(path.read_text())
    for path in sorted((REPO / "dashboards/json").glob("*.json"))
}

_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)(?::(\w+))?\}")
_SPECIAL = re.compile(r"[\\^$*+?.()|[\]{}/]")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_INTERVALS = [
    *("1s", "2s", "5s", "10s", "15s", "20s", "30s", "1m", "2m", "5m", "10m", "15m", "20m", "30m"),
    *("1h", "2h", "3h", "6h", "12h", "1d", "7d"),
]


def seconds(duration):
    return int(duration[:-1]) * _SECONDS[duration[-1]]


def portable(statement):
    """Return a statement, unless InfluxDB 2 or 3 would read it from the wrong retention policy."""
    assert not re.search(r'FROM "raw"\.|SHOW TAG VALUES.*"raw"', statement), statement
    return statement


class View:
    """A dashboard opened on a range of Unix times. `chosen` sets variables; the rest are All.

    Opening it runs each variable's query, in order, as Grafana does.
    """

    def __init__(self, influx, database, uid, since, until, **chosen):
        self.dashboard = DASHBOARDS[uid]
        self.panels = {panel["title"]: panel for panel in self.dashboard["panels"]}
        self._ask = lambda statement: influx.query(database, portable(statement))
        self._span = until - since
        start, end = round(since * 1000), round(until * 1000)
        self.values = {
            "database": database,
            "__from": str(start),
            "__to": str(end),
            "timeFilter": f"time >= {start}ms and time <= {end}ms",
        }
        self.options = {}
        self._unescaped = set()
        for variable in self.dashboard["templating"]["list"]:
            if variable["type"] == "query":
                self._load(variable, chosen.get(variable["name"]))

    def _load(self, variable, choice):
        name = variable["name"]
        rows = self.run(variable["query"])
        self.options[name] = options = [list(row.values())[1] for row in rows]
        if choice is not None:
            assert set([choice] if isinstance(choice, str) else choice) <= set(options)
            self.values[name] = choice
        elif variable.get("includeAll"):
            self.values[name] = variable["allValue"]
            self._unescaped.add(name)
        else:
            self.values[name] = options[0] if options else ""

    def expand(self, query, **macros):
        """Return a query with its variables and macros filled in. An unknown one is an error."""

        def fill(match):
            name, style = match[1] or match[2], match[3]
            value = (self.values | macros)[name]
            if style is None or name in self._unescaped:
                return value
            assert style == "regex"
            listed = [value] if isinstance(value, str) else value
            escaped = [_SPECIAL.sub(r"\\\g<0>", each) for each in listed]
            return escaped[0] if len(escaped) == 1 else f"({'|'.join(escaped)})"

        return _REFERENCE.sub(fill, query)

    def run(self, query, **macros):
        return self._ask(self.expand(query, **macros))

    def targets(self, title):
        """Return the rows of each of a panel's queries."""
        panel = self.panels[title]
        least = seconds(panel.get("interval", "1m"))
        wanted = max(self._span / panel.get("maxDataPoints", 1000), least)
        interval = min(_INTERVALS, key=lambda each: abs(seconds(each) - wanted))
        macros = {"__interval": interval, "__interval_ms": str(seconds(interval) * 1000)}
        return [self.run(target["query"], **macros) for target in panel["targets"]]

    def rows(self, title):
        """Return a panel's rows, with None for a value that the panel maps to a dash."""
        panel = self.panels[title]
        config = panel["fieldConfig"]
        by_column = {
            override["matcher"]["options"]: setting["value"]
            for override in config["overrides"]
            for setting in override["properties"]
            if setting["id"] == "mappings"
        }

        def shown(column, value):
            mappings = by_column.get(column, config["defaults"].get("mappings", []))
            dashes = [float(key) for mapping in mappings for key in mapping["options"]]
            return None if value in dashes else value

        return [
            {column: shown(column, value) for column, value in row.items()}
            for rows in self.targets(title)
            for row in rows
        ]

    def number(self, title):
        """Return what a stat shows."""
        rows = self.rows(title)
        assert len(rows) <= 1
        return rows[0][title] if rows else None
