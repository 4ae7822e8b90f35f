"""A seeded fleet that yields the messages which real agents would send."""

from fleetctl.simulator.fleet import PlantedCase, SimulatedFleet
from fleetctl.simulator.layout import build_fleet
from fleetctl.simulator.sampling import payloads, samples
from fleetctl.simulator.tables import write_tables

__all__ = ["PlantedCase", "SimulatedFleet", "build_fleet", "payloads", "samples", "write_tables"]
