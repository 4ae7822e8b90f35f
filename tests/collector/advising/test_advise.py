"""Advice and its finding, from imported telemetry and from a simulated fleet."""

import csv
import json
import time
from collections import Counter
from contextlib import closing
from datetime import datetime

import pytest
from msgspec.structs import replace

from fleet_collector.alerting import queries
from fleet_collector.analysis.advising.points import saving_points
from fleet_collector.analysis.advising.service import fleet_advice, subjects
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_core.units import DAY, format_time
from fleet_cost.usage import INPUT_WEIGHT
from fleet_rules.kinds.cheaper_accelerator import CheaperAccelerator
from fleet_rules.machine import Episode, alert_of
from fleet_rules.rule import Computed
from fleetctl.simulator import build_fleet, payloads, write_tables
from tests.cost.advice.test_bakeoffs import VLLM
from tests.cost.throughput.test_models import LLAMA_8B
from tests.support.processes import fleetctl, fleetctl_json, shared

START = time.time() // DAY * DAY - 3 * DAY
RANGE = ("--since", format_time(START), "--until", format_time(START + 2 * DAY))
HEADER = "time,host,device,accelerator,utilization_pct,workload,model,input_tokens,output_tokens\n"


def rows(workload, model, chip, devices, loads, capacity, step=3600):
    """Yield telemetry for devices that each make `capacity` output tokens a second when full."""
    for number, load in enumerate(loads):
        when, tokens = format_time(START + number * step), round(capacity * load * step)
        for device in range(devices):
            where = f"{when},{workload}-{device // 8},{device % 8},{chip}"
            yield f"{where},{100 * load},{workload},{model},{4 * tokens},{tokens}\n"


def imported(folder, lines, prices):
    table = "".join(f"{chip},{price},device-hour,2020-01-01\n" for chip, price in prices.items())
    (folder / "prices.csv").write_text("accelerator,price,per,from\n" + table)
    (folder / "telemetry.csv").write_text(HEADER + "".join(lines))
    config = folder / "collector.toml"
    config.write_text('state_dir = "state"\nprices = "prices.csv"\n')
    fleetctl("import", folder / "telemetry.csv", "--config", config)
    return config


def advice_from(config, more=""):
    changed = config.with_name("changed.toml")
    changed.write_text(config.read_text() + more)
    settings = load_collector_settings(changed)
    with closing(Ledger.read(settings.state_dir)) as ledger:
        return fleet_advice(ledger, settings.tables(), settings.advisor)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """$2.0M a month on H100s with a canary at 35%, and a model merely quiet on one chip."""
    busy, quiet = [0.5] * 12 + [0.8] * 12, [0.1] * 12 + [0.2] * 12
    lines = [
        *rows("chat", "acme/house-1", "H100-SXM", 400, busy, 1000),
        *rows("[b]canary", "acme/house-1", "TPU-v6e", 8, busy, 800),
        *rows("quiet", "acme/house-2", "H100-SXM", 16, quiet, 1000),
        *rows("busy", "acme/house-2", "A100-SXM-80GB", 16, busy, 500),
    ]
    price = 2_000_000 / 400 / 730
    prices = {"H100-SXM": price, "TPU-v6e": price * 0.8 * 0.35, "A100-SXM-80GB": price / 2}
    return imported(tmp_path_factory.mktemp("fleet"), lines, prices)


def test_imported_telemetry_of_an_unknown_model_is_told_700k_and_65_percent(config):
    advice = fleetctl_json("advise", "--config", config)
    verdicts = [(each["workload"], each["verdict"]) for each in advice["workloads"]]
    assert verdicts[:2] == [("chat", "migrate"), ("quiet", "right-size")]
    assert {verdict for _, verdict in verdicts[2:]} == {"stay"}
    move, smaller = (each["advised"] for each in advice["workloads"][:2])
    assert (move["monthly_cost"], move["saving_fraction"]) == pytest.approx((700_000, 0.65))
    assert advice["total"]["chip_saving"] == pytest.approx(1_300_000)
    assert advice["total"]["right_sizing_saving"] == pytest.approx(smaller["monthly_saving"])


def test_the_report_has_the_finding_and_leaves_the_look_alike_alone(config):
    findings = fleetctl_json("report", "--config", config, *RANGE)["findings"]
    (found,) = (each for each in findings if each["kind"] == "cheaper_accelerator")
    assert found["subject"] == "chat"
    assert "$700,000 a month instead of $2,000,000, 65% less" in found["summary"]


def test_the_table_ranks_and_one_workload_is_shown_in_depth(config):
    ranked = fleetctl("advise", "--config", config).stdout
    assert ranked.index("chat") < ranked.index("quiet") < ranked.index("[b]canary")
    assert "$1,300,000" in ranked
    assert max(map(len, ranked.splitlines())) <= 100
    deep = fleetctl("advise", "CHAT", "--config", config).stdout
    for words in (
        "measured in this fleet",
        "Breaks even",
        "Payback",
        "Ruled out",
        "shape is unknown",
    ):
        assert words in " ".join(deep.split())
    assert "did you mean chat" in fleetctl("advise", "chta", "--config", config, status=2).stderr


def test_an_empty_ledger_says_so():
    assert "No named workload" in fleetctl("advise").stdout


def test_a_model_described_in_the_configuration_gets_estimates(config):
    config.with_name("config.json").write_text(json.dumps(LLAMA_8B))
    figures = "params_b = 8\nlayers = 32\nkv_values_per_token = 65536"
    for described in ('config = "config.json"', figures):
        advice = advice_from(config, f'[[advisor.models]]\nname = "house-1"\n{described}\n')
        assert "modelled" in {option.evidence_kind for option in advice.workloads[0].options}


def test_a_folder_of_results_is_evidence_and_what_matches_nothing_is_named(config):
    folder = config.with_name("bakeoffs")
    folder.mkdir()
    for name, model in (("a", "acme/house-1"), ("b", "typo")):
        result = VLLM | {"model_id": model, "accelerator": "H200"}
        (folder / f"{name}.json").write_text(json.dumps(result))
    more = '[[advisor.bakeoffs]]\npath = "bakeoffs"\n[[advisor.workloads]]\nname = "chats"\n'
    advice = advice_from(config, more)
    kinds = {option.accelerator: option.evidence_kind for option in advice.workloads[0].options}
    assert kinds["H200"] == "bake-off"
    assert "'chats' matches no workload; did you mean chat?" in advice.warnings[0]
    assert "b.json: no workload serves 'typo'" in advice.warnings[1]


def test_the_rule_counts_the_low_end_and_holds_near_its_threshold(config):
    settings = load_collector_settings(config)
    with closing(Ledger.read(settings.state_dir)) as ledger:
        chat, quiet, *_ = subjects(ledger, settings.tables(), settings.advisor, 0, START + DAY)
    rule = CheaperAccelerator(name="Cheaper", min_monthly_saving=1_299_000)
    assert rule.judge(chat, None) is False
    assert rule.judge(chat, firing=object()) is True
    assert CheaperAccelerator(name="Any").judge(quiet, None) is False
    assert rule.describe(chat, "USD").money_per_month == pytest.approx(1_300_000)


def test_a_finding_names_no_smaller_size_before_a_week(config):
    chat = advice_from(config).workloads[0]
    early = Computed("chat", {}, replace(chat, caveat="Only 1d of traffic was seen."))
    finding = CheaperAccelerator(name="Cheaper").describe(early, "USD")
    assert f"On {chat.move.accelerator} the same work would cost $1,300,000 a" in finding.summary
    assert (chat.move.label in finding.summary, finding.details["target_devices"]) == (False, None)


def test_a_move_that_no_longer_holds_names_no_size(config):
    rule, chat = CheaperAccelerator(name="Cheaper"), advice_from(config).workloads[0]
    subject = Computed("chat", {}, chat)
    alert = alert_of(rule, subject, rule.describe(subject, "USD"), "USD", START)
    over = Episode("chat", "", replace(alert, state="resolved"), alert, START, START)
    (found,) = queries.findings(config.parent, START, START + DAY, episodes=[over])
    assert found.summary.startswith("chat would have cost $1,300,000 a month less on ")
    assert (chat.move.label in found.summary, found.details["target_devices"]) == (False, None)


def test_namesakes_in_two_namespaces_are_two_influx_points(config):
    chat = advice_from(config).workloads[0]
    *each, _ = saving_points([replace(chat, own_labels={"namespace": name}) for name in "ab"])
    assert [tags["namespace"] for _, tags, _ in each] == ["a", "b"]


def test_influx_points_add_up_to_their_total(config):
    *each, (_, _, total) = saving_points(advice_from(config).workloads)
    assert sum(fields["monthly_saving"] for _, _, fields in each) == total["monthly_saving"]
    assert (each[0][1]["workload"], each[0][2]["verdict"]) == ("chat", "migrate")


def test_sizing_covers_the_busiest_minute_of_a_real_trace(tmp_path):
    """The trace's hour is replayed for a day. The ledger keeps only its quarter hours."""
    requests = list(csv.reader(shared("traces/azure_llm_2023_conv.csv").read_text().splitlines()))
    times = [datetime.fromisoformat(row[0]).timestamp() for row in requests[1:]]
    tokens_in, tokens_out = Counter(), Counter()
    for moment, (_, context, generated) in zip(times, requests[1:], strict=True):
        minute = int(moment - times[0]) // 60
        tokens_in[minute] += int(context)
        tokens_out[minute] += int(generated)
    work = [(tokens_out[n] + INPUT_WEIGHT * tokens_in[n]) / 60 for n in range(60)]
    capacity, devices = {"H100-SXM": 250, "TPU-v6e": 100}, {"H100-SXM": 40, "TPU-v6e": 48}

    def lines():
        for quarter in range(96):
            minutes = range(quarter % 4 * 15, quarter % 4 * 15 + 15)
            for chip, count in devices.items():
                busy = 100 * sum(work[n] for n in minutes) / 15 / capacity[chip] / count
                counts = ",".join(
                    str(sum(tokens[n] for n in minutes) // count)
                    for tokens in (tokens_in, tokens_out)
                )
                for device in range(count):
                    where = f"{format_time(START + quarter * 900)},{chip},{device},{chip}"
                    yield f"{where},{busy},{chip},Llama-3.1-8B,{counts}\n"

    config = imported(tmp_path, lines(), {"H100-SXM": 8, "TPU-v6e": 1})
    advice = advice_from(config).workloads[0]
    assert advice.advised.kind == "right-size"
    for option in (advice.advised, advice.move):
        assert max(work) <= option.devices * capacity[option.accelerator] <= 1.15 * max(work)


@pytest.mark.parametrize("healthy", [False, True])
def test_a_simulated_fleet_gives_up_its_planted_case_and_nothing_else(tmp_path, healthy):
    fleet = build_fleet(seed=3, healthy=healthy)
    write_tables(fleet, tmp_path)
    config = tmp_path / "collector.toml"
    config.write_text('state_dir = "state"\nprices = "prices.csv"\n')
    with Pipeline(load_collector_settings(config), lambda: START + 2 * DAY) as pipeline:
        for message in payloads(fleet, START, START + 2 * DAY, 900):
            pipeline.receive(*message)
        pipeline.commit()
        unsettled = advice_from(config)
        pipeline.finish()
    advice = advice_from(config)
    moves = {each.workload: each.move for each in advice.workloads if each.move}
    assert list(moves) == [c.subject for c in fleet.planted if c.kind == "cheaper_accelerator"]
    assert all("latency" in move.evidence and not move.caveats for move in moves.values())
    assert unsettled.total.monthly_saving == pytest.approx(advice.total.monthly_saving)


def test_busy_hosts_that_count_nothing_do_not_make_their_chip_look_slow(tmp_path):
    """Both chips cost the same per token, but only one H100 host in four is scraped."""
    chat = [
        row if ",chat-0," in row else row.rsplit(",", 2)[0] + ",,\n"
        for row in rows("chat", "acme/house-1", "H100-SXM", 32, [0.8] * 3, 1000)
    ]
    other = rows("other", "acme/house-1", "A100-SXM-80GB", 8, [0.8] * 3, 500)
    config = imported(tmp_path, [*chat, *other], {"H100-SXM": 4, "A100-SXM-80GB": 2})

    def told(setting=""):
        advice = advice_from(config, f"[[advisor.workloads]]\n{setting}\n").workloads
        advice = {each.workload: each for each in advice}
        (move,) = (each for each in advice["chat"].options if each.kind == "move")
        assert advice["other"].move is None
        return advice["chat"].verdict, round(move.throughput_ratio, 2)

    assert told() == ("stay", 0.5)
    assert "75% of its busy time" in fleetctl("advise", "--config", config).stdout
    # If the silent hosts are the first one's workers, the counts were right.
    assert told("counts_are_complete = true") == ("migrate", 2)
    assert told("chips_per_replica = 32")[1] == 2
