"""Faults that are commands. Each may be cut short, and must then have done all or nothing."""

import time
from datetime import UTC, datetime, timedelta

from tests.soak.history import Batch

_KEPT_BATCHES = 3  # so that imports overlap


def _import(history, path, batch, chance):
    options = ["--interval", "20m" if batch.rows else "10s"] + ["--replace"] * batch.replaces
    done = history.run("import", ["import", path, *options], chance)
    history.list_imports()
    listed = history.listed.items()
    booked = [n for n, each in listed if each["source"] == str(path) and each["state"] == "booked"]
    assert booked or not done, f"{path} was imported, and is not listed"
    history.batches |= dict.fromkeys(booked, batch)
    history.check()


def import_file(fleet, _target, _seconds, chance):
    """Import rows that overlap earlier imports, on both sides of the month's end."""
    path, rows = fleet.history.draw_rows(chance)
    _import(fleet.history, path, Batch(chance.random() < 0.4, rows), chance)


def import_over_agent(fleet, _target, _seconds, chance):
    """Import other figures for time that an agent has read. They must change nothing."""
    host = fleet.hosts[chance.choice(sorted({"steady", "cramped", "cloned"} & fleet.hosts.keys()))]
    until = int(time.time()) - 60  # a host's books may be some seconds off after a clock step
    starts = range(max(int(fleet.began) + 60, until - 300), until, 10)
    lines = [
        f"{datetime.fromtimestamp(start, UTC):%FT%TZ},{host.name},{gpu.id},H100-SXM,9,99,"
        f"{host.team},batch,9,9"
        for start in starts
        for gpu in host.nvml.gpus
    ]
    if not lines:
        return import_file(fleet, _target, _seconds, chance)
    return _import(fleet.history, fleet.history.new_file(lines), Batch(True, {}), chance)


def undo(fleet, _target, _seconds, chance):
    """Undo an import, which may be one that was cut short. While there are few, import."""
    history = fleet.history
    if len(history.listed) < _KEPT_BATCHES:
        return import_file(fleet, _target, _seconds, chance)
    number = chance.choice(sorted(history.listed))
    done = history.run("undo", ["imports", "undo", number], chance)
    history.list_imports()
    gone = number not in history.listed
    assert gone or not done, f"batch {number} was undone, and is still listed"
    if gone:
        history.batches.pop(number, None)
    return history.check()


def close_or_reopen(fleet, _target, _seconds, chance):
    history = fleet.history
    was_closed = history.closed is not None
    name, options = ("reopen", ["--reopen"]) if was_closed else ("close", [])
    done = history.run(name, ["close", history.month, *options], chance)
    is_closed = any(not each["reopened_at"] for each in history.ask("close")["closes"])
    assert is_closed != was_closed or not done, f"{name} succeeded, and is not listed"
    if is_closed != was_closed:
        history.closed = history.first_month() if is_closed else None
    history.check()


def archive(fleet, _target, _seconds, chance):
    """Move some or all of the past days to Parquet files, beside the collector's own archiver."""
    history = fleet.history
    before = history.edge + timedelta(days=chance.choice([-1, 1, 9, 9]))
    history.run("archive", ["archive", "run", "--before", f"{before:%F}"], chance)
    history.archived_files = max(history.archived_files, history.ask("archive", "verify")["files"])
    history.check()
