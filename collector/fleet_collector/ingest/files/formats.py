"""The kinds of file, and their columns."""

import re
from dataclasses import replace
from pathlib import Path

from fleet_collector.ingest.files.records import Options
from fleet_core.errors import InputError
from fleet_core.metrics.devices import PRESETS
from fleet_cost.sheets import Column, Sheet
from fleet_cost.sheets.header import numbered
from fleet_cost.sheets.numbers import WATTS
from fleet_cost.sheets.sheet import first_lines

TELEMETRY = "telemetry CSV"
NVIDIA_SMI = "nvidia-smi log"
AMD_SMI = "amd-smi log"

COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "requests")

_PERCENT = {"%": 1, "pct": 1, "percent": 1, "ratio": 100, "fraction": 100}
# The tools that write MB count it as 2**20 bytes.
_MIB = {"mib": 1, "mb": 1, "gib": 1024, "gb": 1024, "bytes": 2**-20}
_DCGM = PRESETS["dcgm-exporter"]
# What other programs call each column, the best first. Case and punctuation do not count.
_TOOL_NAMES = {
    "time": "datetime date_time",
    "host": "node node_name",
    "device": "index gpu_index gpu_idx gpu_id gpu device_index device_id",
    "accelerator": f"gpu_name gpu_model {_DCGM.name_label} device_name gpu_type",
    "utilization_pct": "utilization.gpu gpu_utilization gpu_utilisation gpu_util gpu_usage "
    "util_gpu gfx_activity gfx_usage",
    "power_watts": "power.draw.average power.draw power.draw.instant gpu_power gpu_power_draw "
    "power_usage socket_power average_socket_power",
    "memory_used_mib": "used_vram vram_used",
    "memory_total_mib": "total_vram vram_total",
}
# Names that could mean something else in a file that is not a vendor's log.
_LOG_NAMES = {
    "uuid": "gpu_uuid pci.bus_id gpu_bus_id",
    "accelerator": "name",
    "utilization_pct": "sm gfx",
    "power_watts": "pwr",
    "memory_used_mib": "memory.used fb",
    "memory_total_mib": "memory.total",
}
_DCGM_NAMES = {
    "utilization_pct": _DCGM.metrics["utilization"][0],
    "power_watts": _DCGM.metrics["power_watts"][0],
    "memory_used_mib": _DCGM.metrics["memory_used_bytes"][0],
    "memory_total_mib": _DCGM.metrics["memory_total_bytes"][0],
}
_NVIDIA_FIELD = re.compile(
    r"utilization\.gpu|power\.draw|memory\.(used|total)|pci\.bus_id|temperature\.gpu"
)
_AMD_FIELD = re.compile(r"\b(gfx_activity|gfx_usage|socket_power|umc_activity|gfx_clk|gfx_clock)\b")
_DMON_HEADER = re.compile(r"#\s*(date\s+)?(time\s+)?(gpu\s+\w.*)")
_LOG_TIME = re.compile(r"(^|, )\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}(,|$)")
_NVIDIA_COMMAND = (
    "nvidia-smi --query-gpu=timestamp,index,uuid,name,utilization.gpu,power.draw,"
    "memory.used,memory.total --format=csv -l 10"
)


def _columns(options: Options, *, log: bool) -> list[Column]:
    columns = [
        Column("time", "date", required=not log, aliases=("timestamp",)),
        Column("host", required=not options.host, aliases=("hostname",), stand_in="--host"),
        Column("device", required=not (log or options.host)),
        *([Column("uuid")] if log else []),
        Column("accelerator", required=not options.accelerator, stand_in="--accelerator"),
        Column("utilization_pct", "number", aliases=("utilisation_pct",), units=_PERCENT),
        Column("power_watts", "number", aliases=("power",), units=WATTS),
        Column("memory_used_mib", "number", units=_MIB),
        Column("memory_total_mib", "number", units=_MIB),
        Column("host_watts", "number", units=WATTS),
        *(Column(name, "number") for name in COUNTS),
        *map(Column, ("site", "rack", "team", "workload", "model", "purpose")),
        Column("workload_team", near_misses=False),
        Column("job_id", near_misses=False),
        *map(Column, ("label_*", "workload_label_*")),
    ]
    tables = (_TOOL_NAMES, _DCGM_NAMES, _LOG_NAMES if log else {"device": "uuid gpu_uuid"})
    return [
        replace(
            each,
            tool_names=tuple(" ".join(t.get(each.name, "") for t in tables).split()),
            near_misses=each.near_misses and not log,
        )
        for each in columns
    ]


def open_sheet(path: Path, name: str, options: Options) -> tuple[str, Sheet]:
    """Return a file's format and its sheet."""
    try:
        lines = [options.fields] if options.fields else first_lines(path, options.layout)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    lines = [line.strip().lower() for line in lines]
    header, to_csv = options.fields, None
    kind = next(filter(None, map(_kind_of_log, lines)), TELEMETRY)
    if dmon := next(filter(None, map(_DMON_HEADER.fullmatch, lines[:2])), None):
        if not (dmon[1] and dmon[2]):
            raise InputError(f"{name}: has no dates and times; log with: nvidia-smi dmon -o DT")
        kind, header, to_csv = NVIDIA_SMI, ",".join(["time", *dmon[3].split()]), _dmon_to_csv
    elif kind == TELEMETRY and lines and _LOG_TIME.search(lines[0]):
        raise InputError(
            f"{name}: line 1: an nvidia-smi log without a header; "
            "pass the list that --query-gpu was given as --fields"
        )
    columns = _columns(options, log=kind != TELEMETRY)
    sheet = Sheet(path, columns, options.layout, name=name, header=header, to_csv=to_csv)
    places = sheet.header.places
    if "time" not in places:
        command = _NVIDIA_COMMAND if kind == NVIDIA_SMI else "amd-smi metric --csv --watch 10"
        raise InputError(f"{name}: this {kind} has no timestamp; log with: {command}")
    if (
        "device" not in places
        and kind == TELEMETRY
        and (wide := numbered(sheet.header.ignored, "device"))
    ):
        fix = options.layout.how_to_map(wide, "utilization_pct")
        raise InputError(
            f"{name}: there is no device column; if there is one column for each device, "
            f"{fix}, or power_watts or whatever their numbers are"
        )
    return kind, sheet


def _kind_of_log(line: str) -> str:
    words = set(re.findall(r"\w+", line))
    if "device" in words or not re.search("[,;\t]", line):
        return ""
    if _AMD_FIELD.search(line):
        return AMD_SMI
    nvidia = _NVIDIA_FIELD.search(line) or ("timestamp" in words and words & {"index", "uuid"})
    return NVIDIA_SMI if nvidia else ""


def _dmon_to_csv(line: str) -> str:
    """Return a line of `nvidia-smi dmon -o DT` as a CSV's. Headers go, and messages stay."""
    if row := re.match(r"\s*(\d{4})(\d\d)(\d\d)\s+(\S+)\s(.*)", line):
        return ",".join(["{}/{}/{} {}.000".format(*row.groups()), *row[5].split()])
    return "" if line.startswith("#") else line
