"""One host and its devices."""

from dataclasses import replace

from dashboards.figures import COUNT, DEVICES, FRACTION, reading
from dashboards.frame import dashboard, host_choice
from dashboards.panels import chart, table
from dashboards.queries import SHARED_VARIABLES, Figure, Source, raw, total

_DEVICES = replace(DEVICES, filters=(*SHARED_VARIABLES, "host"))
_ENGINES = replace(_DEVICES, measurement=raw("workload"))
_HOST = Source(raw("host"), ("site", "host"), "1m")
_EACH = ["device"]

_BUSY = reading("Utilization", FRACTION, "mean", "utilization")
_WATTS = reading("Power", "watt", "mean", "power_watts")
_HEAT = reading("Highest temperature", "celsius", "max", "temperature_celsius")
_MEMORY = Figure("Memory in use", FRACTION, total("memory_used_bytes"), total("memory_total_bytes"))
_THROTTLED = Figure("Power-throttled", FRACTION, total("power_throttled_seconds"), total("seconds"))

DASHBOARD = dashboard(
    "fleet-host",
    "Host",
    "One host's raw samples, which InfluxDB keeps for a shorter time than cost entries.",
    [
        table(
            "Devices",
            "A shared device is listed under its first workload.",
            _DEVICES,
            _BUSY,
            _MEMORY,
            _WATTS,
            reading("Power limit", "watt", "last", "power_limit_watts"),
            _THROTTLED,
            _HEAT,
            Figure("Samples with status ok", FRACTION, total("ok"), per='count("ok")'),
            reading("Uncorrected ECC errors", COUNT, "sum", "ecc_uncorrected"),
            by=["device", "accelerator", "workload"],
            links={"workload": "fleet-serving"},
        ),
        chart("Utilization", "Time with any kernel running.", _DEVICES, _BUSY, by=_EACH, width=8),
        chart("Memory", "The part of memory that is held.", _DEVICES, _MEMORY, by=_EACH, width=8),
        chart("Temperature", "Each interval's highest.", _DEVICES, _HEAT, by=_EACH, width=8),
        chart("Power", "Measured draw; TPUs report none.", _DEVICES, _WATTS, by=_EACH, width=8),
        chart(
            "Throttled time",
            "Time held back by a power limit.",
            _DEVICES,
            _THROTTLED,
            by=_EACH,
            width=8,
        ),
        chart(
            "Wall power",
            "The whole host's draw, devices included, where it has a meter.",
            _HOST,
            reading("Wall power", "watt", "mean", "watts"),
            width=8,
        ),
        chart(
            "Queued requests",
            "The longest queue in each interval.",
            _ENGINES,
            reading("Queue", COUNT, "max", "queue_depth"),
            by=["workload"],
        ),
        chart(
            "KV cache",
            "The fullest that each engine's cache was in each interval.",
            _ENGINES,
            reading("KV cache", FRACTION, "max", "kv_cache_fraction"),
            by=["workload"],
        ),
    ],
    variable=host_choice(DEVICES),
)
