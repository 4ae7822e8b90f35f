"""The labels that the user lists as tags.

A correction must carry the tags of the entry that it corrects. So a tag leaves out whatever may
have been sent before it was listed, and the first values to come keep their places.
"""

from collections.abc import Iterator

import msgspec

from fleet_collector.ledger import labels, periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import InfluxSettings
from fleet_core.labels import OTHER
from fleet_core.units import HOUR
from fleet_cost.usage import Account


class _Tag(msgspec.Struct):
    since: int = 0  # older periods have it only on accounts after `last_account`
    last_account: int = 0
    values: set[str] = set()


class LabelTags:
    """Use it inside the transaction that seals the entries."""

    def __init__(self, ledger: Ledger, settings: InfluxSettings) -> None:
        self._ledger, self._limit = ledger, settings.max_label_values
        stored = msgspec.json.decode(ledger.get("label_tags", b"{}"), type=dict[str, _Tag])
        self._tags = {key: stored.get(key) or self._begin() for key in settings.labels}

    def _begin(self) -> _Tag:
        ledger = self._ledger
        if not ledger.get("revision"):
            return _Tag()
        return _Tag(
            periods.ceiling(periods.present(ledger), HOUR),
            ledger.get("last_sealed_account") or labels.last_account(ledger),
        )

    def of(self, account: Account, start: int) -> Iterator[tuple[str, str]]:
        """Yield the tags of an account's entry for the period that begins at `start`.

        An empty label is no tag, as on the entries from before it was listed.
        """
        for key, tag in self._tags.items():
            value = account.value(key)
            older = start < tag.since and self._ledger.accounts.id(account) <= tag.last_account
            if older or not value:
                continue
            if len(tag.values) < self._limit:
                tag.values.add(value)
            yield key, value if value in tag.values else OTHER

    def save(self) -> None:
        """Store which values have a tag of their own, and which accounts may have been sent."""
        self._ledger.put("last_sealed_account", labels.last_account(self._ledger))
        self._ledger.put("label_tags", msgspec.json.encode(self._tags))
