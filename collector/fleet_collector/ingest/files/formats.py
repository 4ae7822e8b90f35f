"""The two kinds of file, and their columns."""

import re
from pathlib import Path

from fleet_collector.ingest.files.records import Options
from fleet_core.errors import InputError
from fleet_cost.sheets import Column, Sheet
from fleet_cost.sheets.numbers import WATTS
from fleet_cost.sheets.sheet import first_lines

TELEMETRY = "telemetry CSV"
NVIDIA_SMI = "nvidia-smi log"

COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "requests")

_PERCENT = {"%": 1, "pct": 1, "percent": 1}
_MIB = {"mib": 1, "gib": 1024, "bytes": 2**-20}
_NVIDIA_FIELD = re.compile(
    r"utilization\.gpu|power\.draw|memory\.(used|total)|pci\.bus_id|temperature\.gpu", re.IGNORECASE
)
_NVIDIA_COMMAND = (
    "nvidia-smi --query-gpu=timestamp,index,uuid,name,utilization.gpu,power.draw,"
    "memory.used,memory.total --format=csv -l 10"
)


def _telemetry_columns(options: Options) -> list[Column]:
    return [
        Column("time", "date", required=True, aliases=("timestamp",)),
        Column("host", required=not options.host, aliases=("hostname",)),
        Column("device", required=True),
        Column("accelerator", required=not options.accelerator),
        Column("utilization_pct", "number", aliases=("utilisation_pct",), units=_PERCENT),
        Column("power_watts", "number", aliases=("power",), units=WATTS),
        Column("memory_used_mib", "number", units=_MIB),
        Column("memory_total_mib", "number", units=_MIB),
        Column("host_watts", "number", units=WATTS),
        *(Column(name, "number") for name in COUNTS),
        *map(Column, ("site", "rack", "team", "workload", "model", "purpose")),
    ]


_NVIDIA_COLUMNS = [
    Column("timestamp", "date"),
    Column("host", aliases=("hostname",)),
    Column("index"),
    Column("uuid", aliases=("gpu_uuid",)),
    Column("pci_bus_id", aliases=("gpu_bus_id",)),
    Column("name", aliases=("gpu_name",)),
    Column("utilization_gpu", "number", units=_PERCENT),
    Column("power_draw", "number", units=WATTS),
    Column("power_draw_average", "number", units=WATTS),
    Column("power_draw_instant", "number", units=WATTS),
    Column("memory_used", "number", units=_MIB),
    Column("memory_total", "number", units=_MIB),
]
# For each column of a telemetry CSV, the fields of nvidia-smi that give it, the best first.
_NVIDIA_FIELDS = {
    "time": ("timestamp",),
    "host": ("host",),
    "device": ("index",),
    "uuid": ("uuid", "pci_bus_id"),
    "accelerator": ("name",),
    "utilization_pct": ("utilization_gpu",),
    "power_watts": ("power_draw_average", "power_draw", "power_draw_instant"),
    "memory_used_mib": ("memory_used",),
    "memory_total_mib": ("memory_total",),
}


def open_sheet(path: Path, name: str, options: Options) -> tuple[str, Sheet, dict[str, str]]:
    """Return a file's format, its sheet, and the sheet's column for each figure that it has."""
    try:
        lines = [options.fields] if options.fields else first_lines(path, options.layout)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if any(map(_is_nvidia_header, lines)):
        sheet = Sheet(path, _NVIDIA_COLUMNS, options.layout, name=name, header=options.fields)
        found = {
            figure: field
            for figure, fields in _NVIDIA_FIELDS.items()
            for field in reversed(fields)
            if field in sheet.header.places
        }
        _check_log(name, found, options)
        return NVIDIA_SMI, sheet, found
    if lines and re.search(r"(^|, )\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}(,|$)", lines[0]):
        raise InputError(
            f"{name}: line 1: an nvidia-smi log without a header; "
            "pass the list that --query-gpu was given as --fields"
        )
    sheet = Sheet(
        path, _telemetry_columns(options), options.layout, name=name, header=options.fields
    )
    return TELEMETRY, sheet, {column: column for column in sheet.header.places}


def _is_nvidia_header(line: str) -> bool:
    words = set(re.findall(r"\w+", line.lower()))
    fields = _NVIDIA_FIELD.search(line) or ("timestamp" in words and words & {"index", "uuid"})
    return bool(fields and re.search("[,;\t]", line)) and "device" not in words


def _check_log(name: str, found: dict[str, str], options: Options) -> None:
    if "time" not in found:
        fault = f"has no timestamp; log with: {_NVIDIA_COMMAND}"
    elif "host" not in found and not options.host:
        fault = "does not name its host; pass --host"
    elif "accelerator" not in found and not options.accelerator:
        fault = "has no name field; pass --accelerator, such as H100-SXM"
    elif not found.keys() & {"device", "uuid"} and not options.devices:
        fault = "has no index or uuid; pass --devices with the number of GPUs that it lists in turn"
    else:
        return
    raise InputError(f"{name}: this nvidia-smi log {fault}")
