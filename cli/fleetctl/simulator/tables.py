"""The tables that a collector needs to make sense of a simulated fleet."""

from pathlib import Path

from fleet_core.units import format_time
from fleetctl.files import write_files
from fleetctl.simulator.fleet import SimulatedFleet

# Parts of the on-demand price.
_SPOT, _COMMITTED = 0.4, 0.65


def write_tables(fleet: SimulatedFleet, folder: Path, *, force: bool = False) -> dict[str, Path]:
    """Write the fleet's tables into `folder`. Return their paths by collector.toml key."""
    chips = dict.fromkeys(host.deployment.job.chip for host in fleet.hosts)
    prices = [f"{chip.name},{chip.price_per_hour},device-hour,1970-01-01,,\n" for chip in chips]
    for host in fleet.hosts:
        if host.deployment.spot:
            chip = host.deployment.job.chip
            price = f"{chip.price_per_hour * _SPOT:.2f},device-hour,1970-01-01"
            prices.append(f"{chip.name},{price},{host.origin.host},spot\n")
    racks = (f"{rack.name},{rack.budget_watts}\n" for rack in fleet.racks if rack.name)
    texts = {
        "prices.csv": "accelerator,price,per,from,host,plan\n" + "".join(prices),
        "racks.csv": "rack,budget_watts\n" + "".join(racks),
    }
    if fleet.commitments:
        texts["capacity.csv"] = "accelerator,count,price,from,term,site\n" + "".join(
            f"{each.chip.name},{each.count},{each.chip.price_per_hour * _COMMITTED:.2f},"
            f"{format_time(each.since)[:10]},1y,{each.site.name}\n"
            for each in fleet.commitments
        )
    return {path.stem: path for path in write_files(folder, texts, force=force)}
