"""Any accelerator that a Prometheus endpoint describes, through a mapping of metric names."""

import time
from collections import defaultdict
from collections.abc import Mapping

from fleet_agent import fetch
from fleet_agent.devices.documents import first, total
from fleet_agent.devices.records import (
    Counters,
    DevicePart,
    Report,
    Snapshot,
    SourceError,
    Xid,
    now,
)
from fleet_agent.devices.settings import ExporterSettings
from fleet_agent.threads import Lane
from fleet_core.metrics.devices import PRESETS, SLICE_LABEL, Preset
from fleet_core.metrics.exporters import mig_share
from fleet_core.metrics.labels import LabelMap, names_an_exporter
from fleet_core.metrics.text import parse

_NO_PRESET = Preset("", "", "", {})
_FRACTIONS = ("utilization", "sm_activity", "tensor_activity", "dram_activity")
_THROTTLES = ("power_throttled_seconds", "thermal_throttled_seconds")
_LONGEST_LAG_SECONDS = 300
_XID = "DCGM_FI_DEV_XID_ERRORS"  # the last one, which stays until the next
_LABELS = LabelMap({})


class _Series:
    """The lines of one device."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self.values: dict[str, dict[str, set[float]]] = defaultdict(lambda: defaultdict(set))
        self.xids: set[int] = set()
        self.profiles: dict[str, str] = {}  # by slice
        self.pods: dict[str, set[tuple[str, str]]] = defaultdict(set)

    def add_labels(self, part: str, labels: Mapping[str, str]) -> None:
        """Take in the labels of a line about the device or one of its slices."""
        self.labels |= labels
        if part:
            self.profiles[part] = labels.get("GPU_I_PROFILE", "")
        if (pod := _LABELS.get(labels, "pod")) and not names_an_exporter(pod):
            self.pods[part].add((_LABELS.get(labels, "namespace"), pod))

    def parts(self, name: str) -> tuple[DevicePart, ...]:
        """Return the device and its slices, with the pods that the exporter says hold them."""
        file = self.labels.get("device", "")
        pods = {part: tuple(sorted(self.pods[part])) for part in ("", *self.profiles)}
        return DevicePart((file,), pods=pods[""]), *(
            DevicePart(
                (f"{file}/gi{part}",), part, mig_share(profile, name), None, profile, pods[part]
            )
            for part, profile in self.profiles.items()
        )

    def ambiguous(self) -> list[str]:
        """Return the quantities that have series which disagree."""
        return [q for q, parts in self.values.items() if any(len(v) > 1 for v in parts.values())]

    def get(self, quantity: str) -> float | None:
        """Return the whole device's value."""
        parts = self.values.get(quantity)
        if not parts or any(len(values) > 1 for values in parts.values()):
            return None
        by_slice = {part: next(iter(values)) for part, values in parts.items()}
        if "" in by_slice:
            return by_slice[""]
        if quantity in _FRACTIONS:
            return None
        return sum(by_slice.values()) if quantity.startswith("memory") else max(by_slice.values())


class ExporterSource:
    """Scrapes one endpoint. It keeps in `xids` what each device last showed."""

    def __init__(self, settings: ExporterSettings, xids: dict[str, set[int]]) -> None:
        preset = PRESETS[settings.preset] if settings.preset else _NO_PRESET
        self._settings = settings
        self._id_label = settings.id_label or preset.id_label
        self._index_label = settings.index_label or preset.index_label or self._id_label
        self._name_label = settings.name_label or ("" if settings.name else preset.name_label)
        self._metrics = dict(preset.metrics) | {
            quantity: (each.name, each.scale) for quantity, each in settings.metrics.items()
        }
        self._paced: dict[tuple[str, str], tuple[float, float]] = {}
        self._xids = xids
        self._lane: Lane | None = None

    async def read(self, deadline: float) -> Report:
        """Return the devices as they are now, or the reason why not, within `deadline`."""
        self._lane = self._lane or Lane("exporter")
        try:
            snapshots, codes = await self._lane.call_within(deadline, self._scrape, deadline)
        except TimeoutError:
            return Report({}, {}, SourceError("the exporter does not answer", "stalled"))
        except fetch.FetchError as error:
            return Report({}, {}, SourceError(f"{error}; check that the exporter runs"))
        except SourceError as error:
            return Report({}, {}, error)
        moment = int(time.time() * 1000)
        new = {device: found - self._xids.get(device, set()) for device, found in codes.items()}
        self._xids |= codes
        xids = [Xid(moment, device, code) for device, found in new.items() for code in found]
        return Report({0: snapshots}, {}, xids=xids)

    async def release(self) -> bool:
        """End the thread. No device is held."""
        if self._lane:
            self._lane.close()
        self._lane = None
        return True

    def _scrape(self, deadline: float) -> tuple[list[Snapshot], dict[str, set[int]]]:
        page = fetch.get(self._settings.url, timeout=deadline).decode(errors="replace")
        devices: dict[str, _Series] = defaultdict(_Series)
        quantities = defaultdict(list)
        for quantity, (name, scale) in self._metrics.items():
            quantities[name].append((quantity, scale))
        for point in parse(page, (*quantities, _XID)):
            if (point.name in quantities or point.name == _XID) and (
                key := point.labels.get(self._id_label)
            ):
                series, part = devices[key], point.labels.get(SLICE_LABEL, "")
                series.add_labels(part, point.labels)
                if point.name == _XID and 0 < point.value < 2**16:
                    series.xids.add(int(point.value))
                for quantity, scale in quantities.get(point.name, ()):
                    series.values[quantity][part].add(point.value * scale)
        if self._name_label and any(self._name_label not in s.labels for s in devices.values()):
            # Some exporters name a device once, in an info series.
            for point in parse(page, ("",)):
                named = devices.get(point.labels.get(self._id_label, ""))
                if named and self._name_label in point.labels:
                    named.labels = {**point.labels, **named.labels}
        if not devices:
            raise SourceError(
                f"the page has none of the mapped metrics with the label {self._id_label}; "
                "check url, id_label and metrics"
            )
        keys = sorted(devices)
        snapshots = [self._snapshot(n, key, devices[key]) for n, key in enumerate(keys)]
        xids = {each.id: devices[key].xids for each, key in zip(snapshots, keys, strict=True)}
        self._paced = {key: value for key, value in self._paced.items() if key[0] in xids}
        return snapshots, xids

    def _snapshot(self, position: int, key: str, series: _Series) -> Snapshot:
        get = series.get
        name = series.labels.get(self._name_label) or self._settings.name or "accelerator"
        # A bare number would not tell this device from another source's.
        identity = f"{name}-{key}" if key.isdigit() else key
        used, failed = get("memory_used_bytes"), get("remap_failed")
        from_parts = total(used, get("memory_free_bytes"), get("memory_reserved_bytes") or 0)
        counters = {quantity: get(quantity) for quantity in Counters._fields}
        counters |= {each: self._pace(identity, each, counters[each]) for each in _THROTTLES}
        # An exporter refreshes on a clock of its own, so its energy counter moves in steps that
        # fit no interval. Power, integrated, has no such steps.
        if get("power_watts") is not None:
            counters["energy_joules"] = None
        return Snapshot(
            id=identity,
            number=_index(series.labels, self._index_label, position),
            name=name,
            time=now(),
            utilization=get("utilization"),
            power_watts=get("power_watts"),
            power_limit_watts=get("power_limit_watts"),
            memory_used_bytes=used,
            memory_total_bytes=first(get("memory_total_bytes"), from_parts),
            temperature_celsius=get("temperature_celsius"),
            sm_activity=get("sm_activity"),
            tensor_activity=get("tensor_activity"),
            dram_activity=get("dram_activity"),
            remapped_rows=get("remapped_rows"),
            remap_failed=None if failed is None else failed == 1,
            counters=Counters(**counters),
            parts=series.parts(name),
            problem=self._problem(series),
        )

    def _pace(self, device: str, quantity: str, seconds: float | None) -> float | None:
        """Spread a step in throttled time over the following intervals, where it fits."""
        if seconds is None:
            return None
        moment = now()
        then, before = self._paced.get((device, quantity), (moment, seconds))
        if seconds - before <= _LONGEST_LAG_SECONDS:
            seconds = min(seconds, before + moment - then)
        self._paced[device, quantity] = moment, seconds
        return seconds

    def _problem(self, series: _Series) -> str:
        if ambiguous := series.ambiguous():
            return f"one device has several values of {', '.join(ambiguous)}; check id_label"
        missing = [m.name for q, m in self._settings.metrics.items() if q not in series.values]
        if missing:
            return f"the page lacks {', '.join(missing)}; check metrics"
        if (utilization := series.get("utilization") or 0) > 1:
            own = self._settings.metrics.get("utilization")
            if own and own.scale == 1 and utilization <= 100:
                return "utilization is above 1; set scale = 0.01 for a percentage"
            hint = "; if it lasts, check its scale" if own else ""
            return f"impossible reading left out: utilization of {utilization:.0%}{hint}"
        return ""


def _index(labels: Mapping[str, str], label: str, position: int) -> int:
    text = labels.get(label, "")
    return int(text) if text.isdecimal() and len(text) < 5 else position
