"""Every kind of rule. A new kind is one file in `kinds`, a line here and a runbook section."""

from typing import Any

from fleet_rules.kinds.agent_silent import AgentSilent
from fleet_rules.kinds.budget_overrun import BudgetOverrun
from fleet_rules.kinds.certificate_ending import CertificateEnding
from fleet_rules.kinds.cheaper_accelerator import CheaperAccelerator
from fleet_rules.kinds.collector_trouble import CollectorTrouble
from fleet_rules.kinds.cost_regression import CostRegression
from fleet_rules.kinds.device_lost import DeviceLost
from fleet_rules.kinds.hardware_error import HardwareError
from fleet_rules.kinds.heartbeat import Heartbeat
from fleet_rules.kinds.held_idle import HeldIdle
from fleet_rules.kinds.hosts_dark import HostsDark
from fleet_rules.kinds.latency_target import LatencyTarget
from fleet_rules.kinds.low_utilization import LowUtilization
from fleet_rules.kinds.never_reported import NeverReported
from fleet_rules.kinds.rack_power import RackPower
from fleet_rules.kinds.source_unreadable import SourceUnreadable
from fleet_rules.kinds.threshold import Threshold
from fleet_rules.kinds.unpriced_devices import UnpricedDevices
from fleet_rules.kinds.unused_capacity import UnusedCapacity
from fleet_rules.kinds.unusual_spend import UnusualSpend
from fleet_rules.rule import Rule

_CLASSES: tuple[type[Rule[Any]], ...] = (
    LowUtilization,
    HeldIdle,
    UnusedCapacity,
    RackPower,
    CheaperAccelerator,
    AgentSilent,
    HostsDark,
    NeverReported,
    SourceUnreadable,
    CertificateEnding,
    DeviceLost,
    HardwareError,
    LatencyTarget,
    CostRegression,
    UnusualSpend,
    BudgetOverrun,
    UnpricedDevices,
    CollectorTrouble,
    Heartbeat,
    Threshold,
)

KINDS = {each.kind: each for each in _CLASSES}
