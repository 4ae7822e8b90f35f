"""What a move does to the accelerators' power draw and to its carbon."""

from fleet_core.units import HOURS_PER_MONTH
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.situation import Situation
from fleet_cost.catalogue import Accelerator


def power_change(
    here: Situation,
    chip: Accelerator,
    peer: Situation | None,
    devices: float,
    kept: float,
    fleet: AdvisedFleet,
) -> tuple[float | None, float | None, tuple[str, ...]]:
    """Return the change in watts and in kilograms a month, and how the watts were found."""
    today, (there, basis) = here.profile.watts, _draw(chip, peer)
    if today is None or there is None:
        return None, None, ()
    freed, added = (here.devices - kept) * today, devices * there
    old, new = _kg_per_watt(here, fleet), _kg_per_watt(peer or here, fleet)
    carbon = None if old is None or new is None else added * new - freed * old
    note = f"Power is the accelerators' own: {_basis(here)} today, and {basis} there."
    return added - freed, carbon, (note,)


def _basis(here: Situation) -> str:
    return "modelled" if here.profile.usage.modelled_s else "measured"


def _draw(chip: Accelerator, peer: Situation | None) -> tuple[float | None, str]:
    if peer and peer.profile.watts is not None:
        return peer.profile.watts, _basis(peer)
    if chip.busy_watts is not None:
        return chip.busy_watts, "modelled as always busy"
    return chip.tdp_watts, "taken at the chip's limit"


def _kg_per_watt(here: Situation, fleet: AdvisedFleet) -> float | None:
    site = fleet.tables.terms.site(here.profile.account.site)
    if site.carbon_g_per_kwh is None:
        return None
    return HOURS_PER_MONTH / 1000 * (site.pue or 1) * site.carbon_g_per_kwh / 1000
