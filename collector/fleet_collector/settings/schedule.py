"""Crontab lines, for the digest."""

import re
from datetime import UTC, datetime, tzinfo
from typing import Any

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun")


def _weekdays(field: str) -> str:
    """Spell out a crontab's days of the week. Its 0 is Sunday; APScheduler's 0 is Monday."""
    days: set[str] = set()
    for term in field.lower().replace("*", "0-6").split(","):
        match = re.fullmatch(r"(\w+)(?:-(\w+))?(?:/(\d+))?", term)
        if not match:
            raise ValueError(term)
        first, last = (
            int(day) if day.isdigit() else _DAYS.index(day)
            for day in (match[1], match[2] or match[1])
        )
        last = 7 if last == 0 < first else last
        if not first <= last <= 7:
            raise ValueError(term)
        days.update(_DAYS[first : last + 1 : int(match[3] or 1)])
    return ",".join(sorted(days))


def parse_cron(line: str, zone: tzinfo = UTC) -> Any:
    """Return the APScheduler trigger for a crontab line."""
    from apscheduler.triggers.combining import OrTrigger
    from apscheduler.triggers.cron import CronTrigger

    try:
        minute, hour, day, month, weekday = line.split()
        days = [{"day": day, "day_of_week": _weekdays(weekday)}]
        if not day.startswith("*") and not weekday.startswith("*"):
            # With both set, cron runs on either.
            days = [{key: value} for key, value in days[0].items()]
        return OrTrigger(
            [CronTrigger(minute=minute, hour=hour, month=month, timezone=zone, **on) for on in days]
        )
    except ValueError:
        raise ValueError(
            f"{line!r} is not a crontab line; write minute, hour, day, month and weekday, "
            "like '0 9 * * mon'"
        ) from None


def next_time(trigger: Any, after: float) -> float:
    """Return when a trigger next fires, later than `after`."""
    moment = trigger.get_next_fire_time(None, datetime.fromtimestamp(int(after) + 1, UTC))
    return float(moment.timestamp()) if moment else float("inf")
