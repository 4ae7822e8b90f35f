"""A file's rows once they are checked, and what the user says about the file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import NamedTuple

from fleet_core.labels import Labels as OwnLabels
from fleet_cost.columns import Columns, Floats, Ints
from fleet_cost.sheets import Layout


@dataclass(frozen=True)
class Options:
    """What a file may not say for itself."""

    interval: float | None = None  # seconds that a row covers; inferred when absent
    zone: tzinfo | None = None  # of times without an offset; UTC, with a warning, when absent
    host: str = ""  # these four stand in for an absent column or an empty cell
    accelerator: str = ""
    site: str = ""
    team: str = ""
    devices: int | None = None  # on each host
    fields: str = ""  # the header of a file that has none
    bill_gaps: float = 30.0  # the longest silence of a whole host that is billed
    labels: Mapping[str, str] = field(default_factory=dict)  # like the four above
    layout: Layout = field(default_factory=lambda: Layout(from_options=True))


class FileDevice(NamedTuple):
    """One of a host's devices, known by its index, by another id or by both."""

    number: int | None
    uuid: str | None
    accelerator: str

    def __str__(self) -> str:
        return self.uuid or str(self.number)


class Labels(NamedTuple):
    """Whose a row is."""

    accelerator: str
    site: str
    rack: str
    team: str
    workload: str
    model: str
    purpose: str
    workload_team: str = ""
    job_id: str = ""
    labels: OwnLabels = ()
    workload_labels: OwnLabels = ()

    def label(self, key: str) -> str:
        """Return the value of a label, the workload's before the host's."""
        return dict(self.labels + self.workload_labels).get(key, "")


class FileRows(Columns):
    """`device` and `labels` number the file's FileDevices and Labels. NaN is unknown."""

    start_ms: Ints
    device: Ints
    labels: Ints
    line: Ints
    tenants: Ints  # how many workloads have a row for the device at that time, and so share it
    utilization: Floats  # 0 to 1
    power_watts: Floats
    memory_fraction: Floats
    host_watts: Floats
    input_tokens: Floats
    cached_tokens: Floats
    output_tokens: Floats
    requests: Floats

    def place(self, row: int) -> "RowPlace":
        """Return when and where one row is."""
        return RowPlace(*(getattr(self, name).item(row) for name in RowPlace._fields))


class RowPlace(NamedTuple):
    """The first fields of one of some FileRows."""

    start_ms: int
    device: int
    labels: int
    line: int


FIGURES = FileRows.__struct_fields__[5:]
