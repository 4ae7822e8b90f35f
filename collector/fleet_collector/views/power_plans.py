"""A rack's power plans in sentences."""

from collections.abc import Iterator

from fleet_collector.alerting.racks import RackReport
from fleet_core.text import percent, plural, some, watts
from fleet_cost.power_plans import PowerPlan, on_each_host

METHOD = (
    "Each peak is the one that the range would have had under that plan. The loss of throughput "
    "is modelled, so try a cap on one host first. fleetctl runs none of these commands."
)


def plan_lines(rack: RackReport) -> Iterator[str]:
    """Yield the sentences, and after each plan its commands, which are indented."""
    if rack.plans is None or rack.peak_watts is None or rack.target_watts is None:
        lacks = "no budget in racks.csv" if rack.peak_watts else "no reading in this range"
        yield f"It has {lacks}, so there is no plan."
        return
    yield (
        f"It peaked at {watts(rack.peak_watts)} ({rack.source}), {percent(rack.peak_fraction)} of "
        f"its {watts(rack.budget_watts)} budget. The target is {watts(rack.target_watts)}."
    )
    if not rack.complete:
        yield "Some of its hosts are silent or give no wattage, so the real draw may be higher."
    remedies = [plan for plan in rack.plans if plan.kind != "add_hosts"]
    if rack.peak_watts > rack.target_watts and not remedies:
        yield "No power cap or other rack is enough. Switch hosts off, or raise --target."
    for number, plan in enumerate(remedies, 1):
        yield f"{number}. {_action(plan)} {_effect(plan)}"
        for cap in plan.caps:
            yield f"    {on_each_host(cap.hosts, cap.command)}"
    more = [plan for plan in rack.plans if plan.kind == "add_hosts"]
    for plan in more:
        caps = f" with {_caps(plan)}" if plan.caps else " without a cap"
        yield f"It can take {plural(plan.added_hosts, 'more host')}{caps}. {_effect(plan)}"
    if not more and rack.complete:
        yield "No other host like its hungriest would fit, even under a cap."


def _action(plan: PowerPlan) -> str:
    if plan.moves:
        moves = ", ".join(f"{move.host} to rack {move.to_rack}" for move in plan.moves)
        return f"Move {moves}{f', and run the rest with {_caps(plan)}' if plan.caps else ''}."
    hosts = [host for cap in plan.caps for host in cap.hosts]
    which = f"the training hosts ({some(hosts)})" if plan.kind == "cap_training" else "its hosts"
    return f"Run {which} with {_caps(plan)}."


def _caps(plan: PowerPlan) -> str:
    return " and ".join(f"each {cap.accelerator} capped at {cap.watts:.0f} W" for cap in plan.caps)


def _effect(plan: PowerPlan) -> str:
    low, high = percent(plan.throughput_loss_low), percent(plan.throughput_loss_high)
    risk = f"{low} to {high} of the rack's throughput" if plan.caps else "no throughput"
    return f"The peak becomes {watts(plan.peak_watts)}, with {risk} at risk."
