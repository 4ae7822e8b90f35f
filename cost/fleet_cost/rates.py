"""What devices cost at this moment, for figures that are needed before their period is priced."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fleet_cost.pricing import Cover, draw_on_pools, hourly_cost
from fleet_cost.tariffs import Tariff
from fleet_cost.terms import Capacity
from fleet_cost.usage import Usage

# A host draws on its pools for this many of its intervals after it was last heard.
_PATIENCE = 2.5


class _Holding(NamedTuple):
    devices: dict[tuple[int, ...], float]  # by Tariff.pools
    until: float


class Rates:
    """Shares commitments over the devices that are running, as the cost function will."""

    def __init__(self) -> None:
        self._hosts: dict[str, _Holding] = {}
        self._pools: dict[int, Capacity] = {}
        self._demand: dict[tuple[int, ...], float] = defaultdict(float)
        self._covers: dict[tuple[int, ...], Cover] | None = None
        self._swept = 0.0

    def note(
        self, host: str, parts: Iterable[tuple[Tariff, Usage]], seconds: float, end: float
    ) -> None:
        """Take everything that a host ran in the `seconds` before `end`."""
        devices: dict[tuple[int, ...], float] = {}
        for tariff, usage in parts:
            if tariff.pools:
                devices[tariff.pools] = devices.get(tariff.pools, 0.0) + usage.billed_s / seconds
                for number, pool in zip(tariff.pools, tariff.capacity, strict=True):
                    if self._pools.get(number) is not pool:
                        self._pools[number], self._covers = pool, None
        if devices or host in self._hosts:
            rounded = {pools: round(count, 6) for pools, count in devices.items()}
            self._hold(host, _Holding(rounded, end + _PATIENCE * seconds))
        if self._hosts and abs(end - self._swept) >= seconds:
            self._swept = end
            for name in [name for name, held in self._hosts.items() if held.until < end]:
                self._hold(name, _Holding({}, end))

    def hourly(self, tariff: Tariff, usage: Usage) -> float | None:
        """Return what a device-hour of a noted part costs, with overflow and electricity."""
        if self._covers is None:
            self._covers = draw_on_pools(self._pools, 1.0, self._demand)[0]
        return hourly_cost(tariff, usage, self._covers.get(tariff.pools, ()))

    def _hold(self, host: str, held: _Holding) -> None:
        before = self._hosts.pop(host).devices if host in self._hosts else {}
        if held.devices:
            self._hosts[host] = held
        if held.devices != before:
            self._covers = None
            for pools in before.keys() | held.devices.keys():
                change = held.devices.get(pools, 0.0) - before.get(pools, 0.0)
                self._demand[pools] = round(self._demand[pools] + change, 6)
                if self._demand[pools] <= 0:
                    del self._demand[pools]
