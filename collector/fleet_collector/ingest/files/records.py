"""A file's rows once they are checked, and what the user says about the file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import NamedTuple

from msgspec import Struct

from fleet_core.labels import Labels as OwnLabels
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


class FileRecord(Struct, array_like=True, gc=False):
    """A row. `device` and `labels` number the file's FileDevices and Labels. None is unknown."""

    start_ms: int
    device: int
    labels: int
    line: int
    utilization: float | None = None  # 0 to 1
    power_watts: float | None = None
    memory_fraction: float | None = None
    host_watts: float | None = None
    input_tokens: float | None = None
    cached_tokens: float | None = None
    output_tokens: float | None = None
    requests: float | None = None
    # These depend on the rows around it, so they are set once the rows are in order.
    end_ms: int = 0
    share: float = 1.0  # of the device, where several workloads have a row for it at one time
    host_share_watts: float | None = None  # the device's part of its host's draw
