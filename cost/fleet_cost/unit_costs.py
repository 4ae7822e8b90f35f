"""The sums behind unit costs and breakdowns.

A unit cost divides only the spend of deployments whose output was counted, and only the output
of devices that have a price: training does not make tokens dearer, nor unpriced chips cheaper.
"""

from typing import NamedTuple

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


class Traits(NamedTuple):
    """All that a breakdown depends on in an account's labels."""

    unassigned: bool
    held: bool
    unused: bool
    training: bool
    inference: bool
    priced: bool
    simulated: bool
    # What its deployment counted.
    tokens: bool
    both: bool
    requests: bool
    images: bool


def traits(account: Account) -> Traits:
    """Return an account's traits."""
    counted = account.output.split("+")
    unused = account.output == UNUSED
    produces = bool(account.output) and not unused
    return Traits(
        unassigned=not account.team and not account.workload,
        held=account.held,
        unused=unused,
        training=account.purpose == "training",
        inference=account.purpose == "inference" or (produces and not account.purpose),
        priced=account.plan != "unpriced" and bool(account.accelerator),
        simulated=bool(account.simulated),
        tokens="tokens" in counted,
        both="tokens" in counted and "inputs" in counted,
        requests="requests" in counted,
        images="units" in counted and account.unit.casefold() in ("image", "images"),
    )


def breakdown(has: Traits, amounts: Amounts) -> Breakdown:
    """Return an account's part in each breakdown.

    It only multiplies and adds, so the fields may as well be arrays, of many accounts' values.
    """
    cost, busy, idle = amounts.cost, amounts.busy_cost, amounts.idle_cost
    outputs, images = amounts.output_tokens * has.priced, amounts.units * has.images
    return Breakdown(
        unassigned_idle_cost=idle * has.unassigned,
        unused_capacity_cost=cost * has.unused,
        unused_capacity_s=amounts.billed_s * has.unused,
        training_cost=cost * has.training,
        inference_cost=cost * has.inference,
        token_cost=cost * has.tokens,
        token_busy_cost=busy * has.tokens,
        token_j=(amounts.measured_j + amounts.modelled_j) * has.tokens,
        priced_output_tokens=outputs,
        input_cost=cost * has.both,
        input_busy_cost=busy * has.both,
        priced_input_tokens=amounts.input_tokens * has.both * has.priced,
        blended_output_tokens=outputs * has.both,
        request_cost=cost * has.requests,
        request_busy_cost=busy * has.requests,
        priced_requests=amounts.requests * has.priced,
        images=images,
        image_cost=cost * has.images,
        image_busy_cost=busy * has.images,
        priced_images=images * has.priced,
        simulated_s=(amounts.busy_s + amounts.idle_s) * has.simulated,
        allocated_idle_cost=idle * has.held,
        unallocated_cost=idle * (1 - has.held),
    )
