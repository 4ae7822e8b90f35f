"""`fleetctl dashboards`."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.settings import CollectorSettings, load_collector_settings
from fleet_core.bundled import bundled
from fleet_core.logs import redact
from fleet_core.text import money
from fleetctl import terminal
from fleetctl.files import write_files
from fleetctl.options import ConfigOption, Format, FormatOption

app = typer.Typer()


@app.command()
def dashboards(
    folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path("grafana"),
    config: ConfigOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Write out the Grafana dashboards and their provisioning.

    The currency, and InfluxDB's address and database, come from the collector's configuration.
    """
    folder = folder.resolve()
    paths = write_files(folder, _texts(load_collector_settings(config), folder), force=force)
    if output is Format.JSON:
        terminal.print_json({"files": [str(path) for path in paths]})
        return
    count = sum(path.suffix == ".json" for path in paths)
    print(
        f"Wrote {count} dashboards to {folder / 'json'}, which Grafana must be able to read.\n"
        f"From {folder / 'provisioning'}, copy these and restart Grafana:\n"
        "  dashboards.yaml                 to /etc/grafana/provisioning/dashboards/\n"
        "  influxdb-1, -2 or -3.yaml       to /etc/grafana/provisioning/datasources/\n"
        "Take the one for your InfluxDB's version; its first lines say how to give the password."
    )


def _texts(settings: CollectorSettings, folder: Path) -> dict[str, str]:
    source, texts = bundled("dashboards"), {}
    symbol = money(0, settings.currency).rstrip("0.")
    unit = "currencyUSD" if settings.currency == "USD" else f"currency:{symbol}"
    database = settings.influxdb.database if settings.influxdb else "fleet"
    for path in sorted(source.glob("json/*.json")):
        text = path.read_text().replace('"currencyUSD"', json.dumps(unit))
        texts[f"json/{path.name}"] = text.replace(': "fleet"', f": {json.dumps(database)}")
    values = {"path": str(folder / "json")}
    if influx := settings.influxdb:
        values |= {"url": redact(influx.url), "dbName": influx.database}
    for path in sorted(source.glob("provisioning/*.yaml")):
        texts[f"provisioning/{path.name}"] = _fill(path.read_text(), values)
    return texts


def _fill(text: str, values: dict[str, str]) -> str:
    """Set keys of a provisioning file, keeping its comments."""

    def quoted(match: re.Match[str]) -> str:
        # Grafana reads a single $ as the start of an environment variable.
        value = json.dumps(values[match[2]].replace("$", "$$"), ensure_ascii=False)
        return f"{match[1]}{match[2]}: {value}"

    return re.sub(rf'(?m)^( +)({"|".join(values)}): ".*"$', quoted, text)
