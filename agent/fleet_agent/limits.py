"""Making a sample fit the limits of the wire format, which are read from its annotations."""

import math
from functools import cache
from typing import Any

from msgspec import inspect, structs

from fleet_core.messages import (
    MAX_MESSAGE_BYTES,
    MAX_WORKLOADS,
    RefusedError,
    Sample,
    decode_sample,
    encode,
)

# Room for `oldest`, which is filled in at each sending.
_LARGEST = MAX_MESSAGE_BYTES - 64


def encode_within_limits(sample: Sample) -> bytes:
    """Return a payload that the collector accepts, or raise RefusedError.

    Long text and lists are cut. A reading out of its range becomes unknown.
    """
    try:
        return _checked(sample)
    except (RefusedError, UnicodeEncodeError):
        sample = _fit(sample, _sample_type())
    sample.devices = tuple({device.id: device for device in sample.devices}.values())
    if len(encode(sample)) > _LARGEST:
        for workload in sample.workloads:
            workload.ttft_seconds = workload.itl_seconds = workload.tpot_seconds = None
    return _checked(sample)


def _checked(sample: Sample) -> bytes:
    payload = encode(sample)
    if len(payload) > _LARGEST:
        raise RefusedError("oversized", f"{len(payload)} bytes")
    decode_sample(payload)
    return payload


@cache
def _sample_type() -> inspect.Type:
    return inspect.type_info(Sample)


def _fit(value: Any, kind: inspect.Type) -> Any:
    match kind:
        case inspect.UnionType(types=(inner, _)) if value is not None:
            if isinstance(inner, inspect.IntType | inspect.FloatType):
                return value if _in_range(value, inner) else None
            return _fit(value, inner)
        case inspect.StrType():
            return value[: kind.max_length].encode(errors="replace").decode()
        case inspect.VarTupleType():
            kept = (item for item in value if getattr(item, "workload", 0) < MAX_WORKLOADS)
            return tuple(_fit(item, kind.item_type) for item in kept)[: kind.max_length]
        case inspect.DictType():
            items = list(value.items())[: kind.max_length]
            return {_fit(key, kind.key_type): _fit(item, kind.value_type) for key, item in items}
        case inspect.StructType():
            fitted = {f.name: _fit(getattr(value, f.name), f.type) for f in kind.fields}
            return structs.replace(value, **fitted)
    return value


def _in_range(number: float, kind: inspect.IntType | inspect.FloatType) -> bool:
    low = -math.inf if kind.ge is None else kind.ge
    high = math.inf if kind.le is None else kind.le
    return low <= number <= high
