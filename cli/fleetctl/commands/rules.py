"""`fleetctl rules`."""

import math
import sys
import time
from datetime import UTC
from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.alerting.rules import known_labels
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.files.telemetry import open_telemetry
from fleet_collector.replay import backtest as backtests
from fleet_collector.settings import load_collector_settings
from fleet_core.text import plural, printable
from fleet_core.units import format_duration, parse_range
from fleet_rules.ruleset import SHIPPED, load_rules, shipped_text
from fleetctl.alerts_view import moment, print_history
from fleetctl.import_options import with_file_options
from fleetctl.options import ConfigOption, Format, FormatOption, UntilOption
from fleetctl.terminal import console, plain, print_json, table

app = typer.Typer(no_args_is_help=True, help="Check, test and backtest alert rules.")

_ALERTS_SHOWN = 50

RulesOption = Annotated[
    Path | None,
    typer.Option("--rules", metavar="FILE", help="Default: those that the configuration names."),
]


@app.command()
def show(
    tests: Annotated[bool, typer.Option("--tests", help="Print their tests instead.")] = False,
) -> None:
    """Print the shipped rules, to start a file of your own from."""
    sys.stdout.write(shipped_text("shipped_tests.yaml") if tests else shipped_text())


@app.command()
def check(
    file: Annotated[
        Path | None, typer.Argument(help="Default: the rules that the configuration names.")
    ] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="Default: UTF-8.")] = "",
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Check a rules file, and list what it would run."""
    path, settings = file, load_collector_settings(config)
    if not path:
        path, encoding = settings.rules, encoding or settings.rules_encoding
    ruleset = load_rules(path, encoding)
    ruleset.check_known(known_labels(settings), path)
    rules = ruleset.rules
    if warning := ruleset.warning(path):
        print(f"fleetctl: {printable(warning)}", file=sys.stderr)
    if output is Format.JSON:
        dumped = [{"kind": r.kind, **r.model_dump(mode="json", by_alias=True)} for r in rules]
        print_json(
            {"file": str(path) if path else None, "rules": dumped, "dropped": ruleset.dropped}
        )
        return
    rows = ([r.name, r.kind, r.severity, r.delivery, format_duration(r.for_)] for r in rules)
    console().print(table(["rule", "kind", "severity", "delivery", ">for"], rows, "Rules"))
    console().print(plain(f"No faults in {path or SHIPPED}: {plural(len(rules), 'rule')}."))


@app.command("test")
def run_tests(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Default: the tests of the shipped rules.")
    ] = None,
    rules: RulesOption = None,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Run made-up readings through the rules, and compare the alerts. Exits 1 if any test fails."""
    from fleet_collector.app.rule_tests import run_suite

    settings = load_collector_settings(config) if files or rules else None
    default = rules or (settings.rules if settings else None)
    suites: list[Path | None] = [*files] if files else [None]
    outcomes = [outcome for path in suites for outcome in run_suite(path, default, settings)]
    failed = sum(bool(outcome.failures) for outcome in outcomes)
    if output is Format.JSON:
        print_json({"passed": len(outcomes) - failed, "failed": failed, "tests": outcomes})
    else:
        out = console()
        for outcome in outcomes:
            verdict, style = ("FAIL", "bold red") if outcome.failures else ("ok  ", "")
            out.print(plain(f"{verdict} {outcome.name}", style))
            for failure in outcome.failures:
                out.print(plain(f"       {failure}"))
        out.print(f"{len(outcomes) - failed} passed, {failed} failed.")
    if failed:
        raise typer.Exit(1)


@app.command()
@with_file_options
def backtest(
    file: Annotated[
        Path | None, typer.Argument(help="A telemetry CSV. Default: the stored history.")
    ] = None,
    rules: RulesOption = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Default: 7d, or the whole file.")
    ] = None,
    until: UntilOption = None,
    *,
    options: Options,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Show what the rules would have fired. Nothing is stored, and nobody is paged."""
    settings = load_collector_settings(config)
    path = rules or settings.rules
    ruleset, tables = load_rules(path, settings.layout(path).encoding), settings.tables()
    if not file:  # which may bring labels of its own
        ruleset.check_known(known_labels(settings), path)
    first = since or ("1970-01-02" if file else "7d")
    start, end = parse_range(first, until, now=time.time(), zone=options.zone or UTC)
    if file:
        with open_telemetry(file, tables.catalogue, options) as telemetry:
            end = end if until else math.inf
            result = backtests.over_file(ruleset, tables, telemetry, start, end)
            for warning in telemetry.warnings:
                print(f"fleetctl: {printable(warning)}", file=sys.stderr)
    else:
        result = backtests.over_history(ruleset, settings, tables, start, end)
    if output is Format.JSON:
        print_json(result)
    else:
        _print_backtest(result)


def _print_backtest(result: backtests.Backtest) -> None:
    out = console()
    if result.since >= result.until:
        out.print("There is no data in this range.")
        return
    covered = f"From {moment(result.since)} to {moment(result.until)} UTC"
    out.print(plain(f"{covered}, in steps of {format_duration(result.grain_seconds)}", "bold"))
    print_history(result.alerts[:_ALERTS_SHOWN])
    if (hidden := len(result.alerts) - _ALERTS_SHOWN) > 0:
        out.print(f"And {hidden:,} more; --format json lists them all.")
    ran = [each for each in result.rules if each.fired is not None]
    rows = ([each.rule, each.kind, str(each.fired), str(each.sent)] for each in ran)
    out.print()
    out.print(table(["rule", "kind", ">fired", ">sent"], rows))
    out.print(f"On-call would have had {plural(result.pages, 'page')}.")
    if skipped := [each.rule for each in result.rules if each.fired is None]:
        out.print(plain(f"Not run, since this data lacks what they read: {', '.join(skipped)}."))
