"""Slack's incoming webhooks. A backlog goes out several incidents to a post."""

import html
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.notify.message import clip, line, links_of
from fleet_collector.notify.receivers.base import Address, Receiver
from fleet_core.text import plural, printable
from fleet_rules.alerts import Alert

_SECTION_CHARACTERS = 3000
_SECTIONS_PER_POST = 4
_IN_FULL = 5
_DIGEST_IN_FULL = 20
_BY_NAME = 500
_NAMES_PER_LINE = 10
_LINK_CHARACTERS = 700


def _escape(words: str, limit: int) -> str:
    """Return text that can mention no one and link nowhere, in at most `limit` characters."""
    escaped = html.escape(printable(words), quote=False)
    if len(escaped) <= limit:
        return escaped
    cut = escaped[: limit - 3]
    return (cut[: cut.rindex("&")] if "&" in cut[-4:] else cut) + "..."


def _sections(lines: Iterable[str]) -> Iterator[str]:
    section = ""
    for each in lines:
        if section and len(section) + 1 + len(each) > _SECTION_CHARACTERS:
            yield section
            section = ""
        section = f"{section}\n{each}" if section else each
    yield section


def _title(message: Message, alerts: Sequence[Alert]) -> str:
    if message.kind == "digest":
        return f"Digest: {plural(len(alerts), 'money finding')}, the largest first"
    rules = _escape(", ".join(dict.fromkeys(alert.rule for alert in alerts)), 300)
    if alerts[0].state == "resolved":
        left = f", {message.open_alerts} still firing" if message.open_alerts else ""
        return f"Resolved: {rules} ({plural(len(alerts), 'alert')}{left})"
    return f"{message.severity.title()}: {rules} ({message.open_alerts} firing)"


class Slack(Receiver):
    """One channel."""

    batch = 20
    rate = (1, 1.0)
    final = frozenset({400, 403, 404, 410})
    limited_wait = 30.0

    def bodies(self, messages: Sequence[Message], address: Address, now: float) -> list[Any]:
        """Return as few posts as hold the messages."""
        titles, lines = [], []
        for message in messages:
            for alerts in filter(None, (message.firing, message.resolved)):
                titles.append(_title(message, alerts))
                lines += [f"*{titles[-1]}*", *self._lines(message, alerts)]
        blocks = [
            # Without `verbatim`, Slack turns "@channel" in a label into a mention.
            {"type": "section", "text": {"type": "mrkdwn", "text": section, "verbatim": True}}
            for section in _sections(lines)
        ]
        preview = titles[0] + (f" and {len(titles) - 1} more" if titles[1:] else "")
        if len(messages) == 1:
            preview += f". {_escape(line(messages[0].alerts[0]), 1000)}"
        return [
            {"text": preview, "blocks": blocks[start : start + _SECTIONS_PER_POST]}
            for start in range(0, len(blocks), _SECTIONS_PER_POST)
        ]

    def _lines(self, message: Message, alerts: Sequence[Alert]) -> Iterator[str]:
        in_full = _DIGEST_IN_FULL if message.kind == "digest" else _IN_FULL
        if alerts[0].state == "resolved":
            in_full = 0  # their summaries describe trouble that has passed
        for alert in alerts[:in_full]:
            links = "".join(f" {link}" for link in self._links(alert))
            room = min(1400, _SECTION_CHARACTERS - len(links) - 2)
            yield f"• {_escape(line(alert), room)}{links}"
        names = [_escape(alert.subject, 250) for alert in alerts[in_full : in_full + _BY_NAME]]
        for start in range(0, len(names), _NAMES_PER_LINE):
            yield "• " + ", ".join(names[start : start + _NAMES_PER_LINE])
        if more := alerts[in_full + _BY_NAME :]:
            yield f"{len(more)} more: see `fleetctl alerts`"

    def _links(self, alert: Alert) -> Iterator[str]:
        for key, target in links_of(alert, self.links).items():
            if not key.endswith("_url"):
                yield f"Runbook: {_escape(clip(target, 100), _LINK_CHARACTERS)}"
            elif len(url := html.escape(quote(target, safe="%/:=&?#+@"))) <= _LINK_CHARACTERS:
                yield f"<{url}|{key.removesuffix('_url').title()}>"
