"""One replica's speed: prefill arithmetic, decode memory traffic, links and fixed costs.

`demand_of` holds all that does not depend on calibration, and `timing` broadcasts over arrays of
it, so that a whole curve, or every published result, takes one call.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.physics import Arrangement, Job, specs_of

MAX_BATCH = 2048
# Cards that talk to each other over PCIe, and all cards held to a slot's power and cooling.
_PCIE_ONLY = ("T4", "L4", "A10", "A10G", "A40", "L2", "L20", "L40", "L40S")
_BRIDGED = ("PCIe", "NVL")
# The chip that efficiencies are stated for: an H100 SXM.
_REFERENCE_TFLOPS, _REFERENCE_GB_S = 989, 3350
_TFLOPS_PER_WATT = _REFERENCE_TFLOPS / 700
# Judgements: a chip's share of the network between hosts, what sparse attention's index reads
# against the whole cache, and how busy replicas that only prefill can be kept.
_NETWORK_GB_S, _INDEX_SHARE, _PREFILL_LOAD = 50.0, 0.2, 0.8

Numbers = Any  # a float or an array of them


class Parameters(NamedTuple):
    """What calibration adjusts. The defaults are its priors."""

    compute_efficiency: float = 0.6
    bandwidth_efficiency: float = 0.8
    # A chip with twice the peak reaches 2 ** -falloff of the efficiency.
    compute_falloff: float = 0.15
    bandwidth_falloff: float = 0.15
    narrow_format_gain: float = 0.8  # the exponent on the peak gain of FP8 or FP4 over BF16
    card_efficiency: float = 0.9
    power_falloff: float = 0.5  # a card with half the watts for its peak must lower its clock
    mixture_efficiency: float = 0.6  # of arithmetic, against a dense model's
    step_ms: float = 1.5
    routing_us: float = 50.0  # for each layer of a mixture
    sequence_us: float = 10.0  # scheduling and sampling, for each sequence in a step
    sync_us: float = 15.0  # for each layer and each doubling of the chips
    pcie_gb_s: float = 15.0
    fabric_fraction: float = 0.1  # of memory bandwidth
    other_stack_step: float = 1.5  # the fixed costs, against NVIDIA's
    other_stack_efficiency: float = 0.8


class Demand(NamedTuple):
    """What a job asks of one replica, and what the replica has. Amounts cover all of its chips."""

    chips: Numbers
    max_batch: Numbers
    tflops: Numbers  # of one chip, in 16 bits
    narrow_gain: Numbers
    bandwidth_gb_s: Numbers  # of one chip
    is_card: Numbers
    power_gap: Numbers  # a card's arithmetic for each watt over the reference's, or else 1
    over_pcie: Numbers
    over_network: Numbers
    other_stack: Numbers
    is_language: Numbers
    is_mixture: Numbers
    layers: Numbers
    queues: Numbers  # that requests are divided between
    shared_bytes: Numbers
    routed_bytes: Numbers
    chosen_share: Numbers
    token_flop: Numbers
    exchange_bytes: Numbers  # that each chip sends for a token
    cache_bytes: Numbers  # read for one output token
    attention_flop: Numbers  # for one output token
    prompt_tokens: Numbers  # not cached
    prompt_attention_flop: Numbers
    output_tokens: Numbers


class Timing(NamedTuple):
    """Output tokens per second per chip, and a request's mean latencies in seconds."""

    per_chip: Numbers
    tpot: Numbers
    ttft: Numbers


def joined_chips(chip: Accelerator) -> int:
    """Return the most chips that work as one replica without a network between them."""
    if chip.kind == "tpu" or chip.name in ("GB200", "GB300"):
        return 64
    return 16 if chip.vendor == "AWS" else 8


def _attended_values(job: Job, context: float) -> float:
    """Return the cached values that attention reads for one token after some others."""
    model, read = job.model, context
    if model.attended_tokens:
        read = min(context, model.attended_tokens + _INDEX_SHARE * context)
    windowed = model.window_values_per_token * min(context, model.window)
    return model.kv_values_per_token * read + windowed


def demand_of(job: Job, chip: Accelerator, way: Arrangement) -> Demand:
    """Return what a job asks of one arrangement of a chip."""
    model, specs, chips = job.model, specs_of(chip), way.chips
    is_language = bool(job.token_bytes)
    pcie_only = chip.name in _PCIE_ONLY or chip.name.startswith("RTX")
    is_card = pcie_only or any(word in chip.name for word in _BRIDGED)
    hidden = math.sqrt(model.active_params_b * 1e9 / (12 * model.layers))
    # Two all-reduces a layer, of 16-bit activations, each sent and received round a ring; or each
    # token to its experts and back.
    sent = 8 if way.parallelism == "tensor" else 4 * model.active_experts / chips
    prompt = max(job.input_tokens * (1 - job.cached), 1)
    per_value = 2 * model.heads / model.kv_heads
    attended = _attended_values(job, job.input_tokens + job.output_tokens / 2)
    cache = attended * job.precision.kv_bytes + 4 * model.state_values  # a state is rewritten
    return Demand(
        chips=chips,
        max_batch=min(way.room(job, chip), MAX_BATCH * way.weight_copies()),
        tflops=specs.tflops,
        # Image models keep most layers in 16 bits, whatever their label says.
        narrow_gain=((is_language and getattr(chip, job.precision.rate)) or specs.tflops)
        / specs.tflops,
        bandwidth_gb_s=specs.bandwidth_gb_s,
        is_card=is_card,
        power_gap=max(is_card * specs.tflops / (chip.tdp_watts or math.inf) / _TFLOPS_PER_WATT, 1),
        over_pcie=pcie_only or (is_card and chips > 2),
        over_network=chips > joined_chips(chip),
        other_stack=chip.vendor != "NVIDIA",
        is_language=is_language,
        is_mixture=model.is_mixture,
        layers=model.layers,
        queues=way.weight_copies(),
        shared_bytes=job.shared_bytes * way.weight_copies(),
        routed_bytes=job.routed_bytes,
        chosen_share=model.chosen_share,
        token_flop=2 * model.active_params_b * 1e9,
        exchange_bytes=sent * model.layers * hidden * (1 - 1 / chips),
        cache_bytes=cache * way.cache_copies(model),
        attention_flop=per_value * attended,
        prompt_tokens=prompt,
        prompt_attention_flop=per_value
        * prompt
        * _attended_values(job, job.input_tokens - prompt / 2),
        output_tokens=job.output_tokens,
    )


def stacked(demands: Sequence[Demand]) -> Demand:
    """Return demands as one, with a column of numbers in each field."""
    return Demand(*np.array(demands, dtype=float).T[:, :, None])


def timing(d: Demand, batch: Numbers, p: Parameters, *, split: bool = False) -> Timing:
    """Return a replica's speed with some requests in progress, under continuous batching."""
    reached = d.chips * p.card_efficiency**d.is_card * p.other_stack_efficiency**d.other_stack
    reached *= d.power_gap**-p.power_falloff
    flops = d.tflops * 1e12 * p.compute_efficiency * reached
    flops = flops * (d.tflops / _REFERENCE_TFLOPS) ** -p.compute_falloff
    bandwidth = d.bandwidth_gb_s * 1e9 * p.bandwidth_efficiency * reached
    bandwidth *= np.minimum((d.bandwidth_gb_s / _REFERENCE_GB_S) ** -p.bandwidth_falloff, 1.15)
    link = np.where(d.over_pcie, p.pcie_gb_s, d.bandwidth_gb_s * p.fabric_fraction)
    link = np.where(d.over_network, np.minimum(link, _NETWORK_GB_S), link)
    token_s = d.token_flop / (flops * d.narrow_gain**p.narrow_format_gain)
    token_s /= p.mixture_efficiency**d.is_mixture
    exchange_s = d.exchange_bytes / (link * 1e9)

    stack = p.other_stack_step**d.other_stack
    layer_us = p.sync_us * np.log2(d.chips) * (1 + d.over_network) + p.routing_us * d.is_mixture
    fixed_s = (p.step_ms / 1e3 + d.layers * layer_us / 1e6) * stack
    # A step reads only the experts that some token chose.
    weights = d.shared_bytes + d.routed_bytes * (1 - (1 - d.chosen_share) ** batch)
    # Arithmetic and reading overlap, but never perfectly.
    step_s = np.hypot(weights / bandwidth, batch * token_s) + fixed_s
    attention_s = np.hypot(d.cache_bytes / bandwidth, d.attention_flop / flops)
    step_s += batch * (attention_s + exchange_s + p.sequence_us / 1e6 * stack / d.queues)
    step_s = np.where(d.is_language, step_s, batch * token_s)

    prefill_s = d.prompt_tokens * (token_s + exchange_s) + d.prompt_attention_flop / flops
    others_s = batch * prefill_s / d.output_tokens * d.is_language  # their prefill, for each step
    tpot = step_s if split else step_s + others_s
    load = _PREFILL_LOAD if split else others_s / tpot * (1 - 1 / batch)
    # Prompts arrive at random and wait for each other, as in an M/D/1 queue.
    ttft = step_s + prefill_s * d.queues * (1 + load / (2 * (1 - load)))
    if split:
        ttft += d.cache_bytes / (d.chips * _NETWORK_GB_S * 1e9)
    spent_s = step_s + others_s / (_PREFILL_LOAD if split else 1)
    return Timing(batch / spent_s / d.chips, tpot, ttft)
