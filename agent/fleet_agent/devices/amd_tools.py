"""The JSON of `amd-smi` and of the older `rocm-smi`, as one snapshot for each die."""

import json
import re
import subprocess
from typing import Any

from fleet_agent import programs
from fleet_agent.devices.documents import dig, first, items, number, text
from fleet_agent.devices.records import Counters, Snapshot, SourceError, now

_MIB = 2**20  # what amd-smi calls MB
_SECONDS = 30
_ROCM_SMI_FLAGS = (
    "--showproductname --showbus --showuse --showpower --showmaxpower --showtemp --showmeminfo vram"
)


def _run(*command: str) -> Any:
    try:
        result = programs.run(command, _SECONDS)
    except subprocess.TimeoutExpired:
        raise SourceError(f"{command[0]} does not answer", "stalled") from None
    output = result.stdout
    # Warnings can come before the document.
    for start in re.finditer(r"^\s*(?=[\[{])", output, re.MULTILINE):
        try:
            return json.JSONDecoder().raw_decode(output, start.end())[0]
        except (ValueError, RecursionError):
            if output[start.end() :].lstrip("[ \n").startswith("{"):
                break
    said = (result.stderr.strip() or output.strip())[:200]
    raise SourceError(f"{command[0]} gave no JSON (status {result.returncode}): {said}")


def _gpus(document: Any) -> dict[int, Any]:
    """Return amd-smi's entries by index. ROCm 7 wraps the list in an object."""
    entries = items(document, "gpu_data") or items(document)
    return {int(n): entry for entry in entries if (n := number(entry, "gpu")) is not None}


def _value(document: Any, *keys: str, scale: float = 1) -> float | None:
    """Return a reading, which is a bare number in early releases and {value, unit} since."""
    return first(
        number(document, *keys, "value", scale=scale), number(document, *keys, scale=scale)
    )


class AmdSmi:
    """Runs amd-smi. Names and addresses are asked for once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._static: dict[int, Any] = {}

    def read(self) -> list[Snapshot]:
        """Return every die and partition."""
        metrics = _gpus(_run(self._path, "metric", "--json"))
        if not metrics:
            raise SourceError("amd-smi lists no GPU, or its output has a new form")
        if self._static.keys() != metrics.keys():
            self._static = _gpus(_run(self._path, "static", "--json"))
        return [_amd_smi_die(n, self._static.get(n), metrics[n]) for n in sorted(metrics)]


def _amd_smi_die(index: int, static: Any, metric: Any) -> Snapshot:
    power_keys = ("socket_power", "current_socket_power", "average_socket_power")
    return Snapshot(
        id=text(static, "bus", "bdf").lower() or str(index),
        number=index,
        name=text(static, "asic", "market_name") or "AMD GPU",
        time=now(),
        utilization=_value(metric, "usage", "gfx_activity", scale=0.01),
        power_watts=first(*(_value(metric, "power", key) for key in power_keys)),
        power_limit_watts=first(
            _value(static, "limit", "socket_power"),
            _value(static, "limit", "ppt0", "socket_power_limit"),
        ),
        memory_used_bytes=_value(metric, "mem_usage", "used_vram", scale=_MIB),
        memory_total_bytes=_value(metric, "mem_usage", "total_vram", scale=_MIB),
        temperature_celsius=first(*(_value(metric, "temperature", k) for k in ("hotspot", "edge"))),
        dram_activity=_value(metric, "usage", "umc_activity", scale=0.01),
        counters=Counters(
            # Cards without the counter say zero. Idle ones say THROTTLED, so that is not read.
            energy_joules=_value(metric, "energy", "total_energy_consumption") or None,
            ecc_corrected=_value(metric, "ecc", "total_correctable_count"),
            ecc_uncorrected=_value(metric, "ecc", "total_uncorrectable_count"),
        ),
    )


def read_rocm_smi(path: str) -> list[Snapshot]:
    """Return every die that rocm-smi lists."""
    document = _run(path, *_ROCM_SMI_FLAGS.split(), "--json")
    names = [key for key in document if re.fullmatch(r"card\d+", str(key))]
    if not names:
        raise SourceError("rocm-smi lists no GPU, or its output has a new form")
    indexes = sorted(int(name.removeprefix("card")) for name in names)
    return [_rocm_smi_die(index, dig(document, f"card{index}")) for index in indexes]


def _rocm_smi_die(index: int, card: Any) -> Snapshot:
    series = text(card, "Card series") or text(card, "Card Series") or "AMD GPU"
    product = re.search(r"\[(Instinct .+)\]", series)
    return Snapshot(
        id=text(card, "PCI Bus").lower() or str(index),
        number=index,
        name=f"AMD {product[1]}" if product else series,
        time=now(),
        utilization=number(card, "GPU use (%)", scale=0.01),
        power_watts=first(
            number(card, "Average Graphics Package Power (W)"),
            number(card, "Current Socket Graphics Package Power (W)"),
        ),
        power_limit_watts=number(card, "Max Graphics Package Power (W)"),
        memory_used_bytes=number(card, "VRAM Total Used Memory (B)"),
        memory_total_bytes=number(card, "VRAM Total Memory (B)"),
        temperature_celsius=first(
            *(number(card, f"Temperature (Sensor {key}) (C)") for key in ("junction", "edge"))
        ),
    )
