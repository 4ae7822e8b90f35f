"""A change in sentences, for the terminal, the page and alerts."""

from collections.abc import Callable

from msgspec.structs import replace

from fleet_core.text import count, exact_money, money, percent
from fleet_cost.changes.causes import Change, Contributor
from fleet_cost.sharing import apportion

LABELS = {
    "calendar": "Length of the period",
    "missing_data": "Missing data",
    "unpriced": "Unpriced hours",
    "new_workloads": "New workloads",
    "ended_workloads": "Ended workloads",
    "volume": "Volume",
    "mix": "Mix",
    "price": "Price",
    "unused_commitment": "Unused commitment",
    "not_monitored": "Billed, not monitored",
    "adjustments": "Adjustments",
    "utilization": "Utilization",
    "throughput": "Throughput",
    "request_shape": "Request shape",
}

# What a cause is called when it raised the cost, and when it lowered it.
_SPEND = {
    "calendar": ("A longer period", "A shorter period"),
    "missing_data": ("Data that the earlier period lacks", "Data that this period lacks"),
    "unpriced": ("Hours that had no price before", "Hours that have no price now"),
    "new_workloads": ("New workloads",) * 2,
    "ended_workloads": ("Workloads that ended",) * 2,
    "volume": ("More device-hours", "Fewer device-hours"),
    "mix": ("A shift to dearer devices or plans", "A shift to cheaper devices or plans"),
    "price": ("Higher prices", "Lower prices"),
    "unused_commitment": ("More unused prepaid capacity", "Less unused prepaid capacity"),
    "not_monitored": ("More billed time without monitoring", "Less billed time without monitoring"),
    "adjustments": ("Adjustments to closed months",) * 2,
}
_TOKENS = {
    "price": ("Dearer device-hours", "Cheaper device-hours"),
    "utilization": ("Lower utilization", "Higher utilization"),
    "throughput": ("Lower throughput", "Higher throughput"),
    "request_shape": ("More input for each output token", "Less input for each output token"),
    "mix": ("A shift to dearer workloads", "A shift to cheaper workloads"),
}
_MAX_SENTENCES = 4
_WORTH_A_SENTENCE = 0.02  # of the largest cause


class Printed:
    """A change as it is printed: with as many digits as its size needs, and still adding up."""

    def __init__(self, change: Change, currency: str) -> None:
        size = max(abs(change.before), abs(change.after))
        self._currency = currency
        self._digits = digits = 0 if size >= 1000 else 3 if 0 < size < 10 else 2
        self.before, self.after = round(change.before, digits), round(change.after, digits)
        scale, causes = 10**digits, [cause for cause in change.causes if cause.amount]
        whole = round((self.after - self.before) * scale)
        units = apportion([cause.amount * scale for cause in causes], whole) if causes else []
        self.causes = [
            replace(c, amount=n / scale) for c, n in zip(causes, units, strict=True) if n
        ]

    def figure(self, amount: float, plus: str = "") -> str:
        """Return an amount of money, with `plus` before it if it is above zero."""
        amount = round(amount, self._digits)
        return plus * (amount > 0) + exact_money(amount, self._currency, self._digits)

    def headline(self, subject: str) -> str:
        """Return 'Spend rose by $20.00 (20%), from $100.00 to $120.00.'."""
        before, after, size = self.before, self.after, abs(self.after - self.before)
        if not (before or after):
            return f"{subject} was nil or unknown in both periods."
        if not size:
            return f"{subject} stayed at {self.figure(after)}."
        part = f" ({percent(size / before)})" if before > 0 else ""
        return (
            f"{subject} {'rose' if after > before else 'fell'} by {self.figure(size)}{part}, "
            f"from {self.figure(before)} to {self.figure(after)}."
        )


def spend_sentences(change: Change, currency: str) -> list[str]:
    """Return a sentence for each of the largest causes of a change in spend."""
    stretched = bool(change.amount("calendar") or change.amount("missing_data"))
    measures: dict[str, tuple[Callable[[float], str], str]] = {
        "volume": (count, "device-hours" + ", over equal time" * stretched),
        "mix": (percent, "of the hours"),
        "price": (lambda price: money(price, currency), "an hour"),
    }
    return _sentences(change, currency, _SPEND, measures)


def token_sentences(change: Change, currency: str) -> list[str]:
    """Return a sentence for each of the largest causes of a change in cost per token."""
    measures: dict[str, tuple[Callable[[float], str], str]] = {
        "price": (lambda price: money(price, currency), "an hour"),
        "utilization": (percent, "busy"),
        "throughput": (count, "blended tokens a busy device-second"),
        "request_shape": (count, "input tokens for each"),
        "mix": (percent, "of the tokens"),
    }
    return _sentences(change, currency, _TOKENS, measures)


def _sentences(
    change: Change,
    currency: str,
    subjects: dict[str, tuple[str, str]],
    measures: dict[str, tuple[Callable[[float], str], str]],
) -> list[str]:
    printed, sentences = Printed(change, currency), []
    causes = sorted(printed.causes, key=lambda cause: -abs(cause.amount))[:_MAX_SENTENCES]
    for cause in causes:
        size = printed.figure(abs(cause.amount))
        if abs(cause.amount / causes[0].amount) < _WORTH_A_SENTENCE:
            break
        # Missing data and prices change the figure, and not what was paid.
        nominal = cause.kind in ("missing_data", "unpriced", "not_monitored")
        verbs = ("added", "took off" if nominal else "saved")
        lowered = cause.amount < 0
        named = [each for each in cause.largest if (each.amount < 0) == lowered]
        detail = _detail(named, measures.get(cause.kind), printed)
        sentences.append(f"{subjects[cause.kind][lowered]} {verbs[lowered]} {size}{detail}.")
    return sentences


def _detail(
    named: list[Contributor], measure: tuple[Callable[[float], str], str] | None, printed: Printed
) -> str:
    if not named:
        return ""
    name, before, after = named[0].name, named[0].before, named[0].after
    if measure and before is not None and after is not None:
        figure, unit = measure
        opening = f", led by {name}, which" if named[1:] else f": {name}"
        return f"{opening} went from {figure(before)} to {figure(after)} {unit}"
    if len(named) == 1:
        return f" ({name})"
    return ", led by " + ", ".join(f"{e.name} ({printed.figure(abs(e.amount))})" for e in named[:3])
