"""The sums behind unit costs and breakdowns.

A unit cost divides only the spend of deployments whose output was counted, and only the output
of devices that have a price: training does not make tokens dearer, nor unpriced chips cheaper.
"""

from fleet_cost.quantities import Quantities
from fleet_cost.usage import UNUSED, Account, Amounts


class Breakdown(Quantities):
    """Parts of an account's Amounts that depend on its labels. They add up, corrections too."""

    __slots__ = ()
    unassigned_idle_cost: float = 0.0  # no team and no workload
    unused_capacity_cost: float = 0.0  # part of the unobserved cost
    unused_capacity_s: float = 0.0
    training_cost: float = 0.0
    inference_cost: float = 0.0
    token_cost: float = 0.0
    token_busy_cost: float = 0.0
    token_j: float = 0.0
    priced_output_tokens: float = 0.0
    # These four are of deployments that counted both input and output.
    input_cost: float = 0.0
    input_busy_cost: float = 0.0
    priced_input_tokens: float = 0.0
    blended_output_tokens: float = 0.0
    request_cost: float = 0.0
    request_busy_cost: float = 0.0
    priced_requests: float = 0.0
    images: float = 0.0
    image_cost: float = 0.0
    image_busy_cost: float = 0.0
    priced_images: float = 0.0
    simulated_s: float = 0.0  # observed device time that a simulator made up
    allocated_idle_cost: float = 0.0
    unallocated_cost: float = 0.0


def breakdown(account: Account, amounts: Amounts) -> Breakdown:
    """Return an account's part in each breakdown."""
    cost, busy, idle = amounts.cost, amounts.busy_cost, amounts.idle_cost
    inputs, outputs = amounts.input_tokens, amounts.output_tokens
    requests, units = amounts.requests, amounts.units
    priced = account.plan != "unpriced" and bool(account.accelerator)
    counted = account.output.split("+")
    tokens, serves = "tokens" in counted, "requests" in counted
    both = tokens and "inputs" in counted
    images = "units" in counted and account.unit.casefold() in ("image", "images")
    unused = account.output == UNUSED
    produces = bool(account.output) and not unused
    inference = account.purpose == "inference" or (produces and not account.purpose)
    return Breakdown(
        unassigned_idle_cost=idle * (not account.team and not account.workload),
        unused_capacity_cost=cost * unused,
        unused_capacity_s=amounts.billed_s * unused,
        training_cost=cost * (account.purpose == "training"),
        inference_cost=cost * inference,
        token_cost=cost * tokens,
        token_busy_cost=busy * tokens,
        token_j=(amounts.measured_j + amounts.modelled_j) * tokens,
        priced_output_tokens=outputs * priced,
        input_cost=cost * both,
        input_busy_cost=busy * both,
        priced_input_tokens=inputs * (both and priced),
        blended_output_tokens=outputs * (both and priced),
        request_cost=cost * serves,
        request_busy_cost=busy * serves,
        priced_requests=requests * priced,
        images=units * images,
        image_cost=cost * images,
        image_busy_cost=busy * images,
        priced_images=units * (images and priced),
        simulated_s=(amounts.busy_s + amounts.idle_s) * account.simulated,
        allocated_idle_cost=idle * account.held,
        unallocated_cost=idle * (not account.held),
    )
