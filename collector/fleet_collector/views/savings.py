"""What became of a saving, in a sentence."""

from fleet_core.text import money, percent, plural
from fleet_core.units import format_time
from fleet_cost.savings import Saving


def day(time: float | None) -> str:
    """Return the date of a time, in UTC."""
    return format_time(time or 0)[:10]


def remark(saving: Saving, currency: str) -> str:
    """Return why a saving was dismissed, or how it was measured."""
    if saving.returns_at:
        last = saving.history[-1]
        by = f" by {last.author}" if last.author else ""
        return f"dismissed{by} until {day(saving.returns_at)}: {last.reason}"
    if saving.unmeasured:
        return f"done on {day(saving.done_at)}, but {saving.unmeasured}."
    if not (result := saving.measured):
        return ""
    before, after, kept, low, high = (
        money(amount, currency)
        for amount in (
            *(result.monthly_cost_before, result.monthly_cost_after, result.still_paid_for),
            *(result.monthly_saving_low, result.monthly_saving_high),
        )
    )
    said = (
        f"done on {day(saving.done_at)}. Over {plural(result.hours_after / 24, 'day')} since, it "
        f"cost {after} a month against {before} before"
    )
    if result.traffic_ratio is None:
        said += "; its traffic is not known, so that is not adjusted."
    else:
        said += f", with {percent(result.traffic_ratio)} of the traffic."
        said += f" The saving is between {low} and {high}." if low != high else ""
    if result.still_paid_for >= 0.005:
        said += f" Devices that it freed still cost {kept} a month, which is not saved yet."
    return said
