"""The rule for devices that are held and idle."""

import re
import shlex

import pytest
from msgspec.structs import replace
from pytest import approx

from fleet_collector.alerting.queries import current_alerts
from fleet_core.errors import InputError
from fleet_cost.jobs import Job
from fleet_rules.kinds.held_idle import free_command
from fleet_rules.ruleset import parse_rules
from tests.collector.jobs.support import card, pod, run, slurm
from tests.support.books import HOUR, ONE_DOLLAR, T0, Host

STEP = 900


def alerts(books, kind="held_idle"):
    books.pipeline.finish()
    return [alert for alert in current_alerts(books.settings.state_dir) if alert.kind == kind]


def test_the_hours_outlast_a_restart_and_a_silent_host_resolves_nothing(open_books):
    books, host = open_books(prices=ONE_DOLLAR, now=T0), Host(team="platform")
    idle = [card(0, 0.0), card(1, 0.0)]
    run(books, host, HOUR, idle, [slurm(7)], STEP)
    books.restart()
    run(books, host, HOUR, idle, [slurm(7)], STEP)
    (alert,) = alerts(books)
    assert (alert.labels["team"], alert.details["command"]) == ("vision", "scancel 7")
    assert alert.details["wasted"] == approx(books.total()["allocated_idle_cost"]) == 4
    (finding,) = books.report().findings
    assert finding["summary"].endswith("To free them: scancel 7")
    books.now += 5 * HOUR
    assert [each.started_at for each in alerts(books)] == [alert.started_at]
    host.time = books.now
    run(books, host, STEP, idle, [slurm(7)], STEP)
    assert alerts(books)[0].details["idle_device_hours"] == approx(4.5)
    run(books, host, STEP, [card(0, 0.0, None), card(1, 0.0, None)], [], STEP)
    assert alerts(books) == []


@pytest.mark.parametrize("other", [0.5, None], ids=["one works", "unknown"])
def test_a_job_is_not_idle_unless_all_of_it_is_known_to_be(open_books, other):
    books, hosts = open_books(now=T0), [Host("h1"), Host("h2")]
    for _ in range(8):
        for host, busy in zip(hosts, (other, other and 0.0), strict=True):
            run(books, host, STEP, [card(0, busy)], [slurm(7)], STEP)
    assert alerts(books) == []


def test_a_job_whose_readings_stop_is_not_idle_since_then(open_books, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text(
        "rules: [{kind: held_idle, window: 5m, every: 1m}]"
    )
    books, host = open_books(now=T0, toml=f'rules = "{rules}"\n'), Host()
    for busy in (0.1, None):
        run(books, host, 420, [card(0, busy)], [slurm(7)], 60)
    assert alerts(books) == []


SHRINK = (
    "kubectl --namespace=prod annotate --overwrite pod/a pod/b "
    "controller.kubernetes.io/pod-deletion-cost=-1 && "
    "kubectl --namespace=prod scale deployment/chat --replicas=1 --current-replicas=3"
)


@pytest.mark.parametrize(
    ("kind", "commands"),
    [("Deployment", [SHRINK]), ("StatefulSet", [None]), ("JobSet", []), ("CronJob", [])],
)
@pytest.mark.parametrize("team", ["search", "another"])
def test_idle_pods_are_one_alert_that_spares_those_that_work(open_books, kind, commands, team):
    books, pods = open_books(now=T0), [pod(name, kind=kind) for name in "abc"]
    pods[2].team = team
    run(books, Host(), HOUR, [card(0, 0.0, 0), card(1, 0.0, 1), card(2, 0.8, 2)], pods, STEP)
    assert [alert.details["command"] for alert in alerts(books)] == commands


@pytest.mark.parametrize(("mark", "commands"), [("_", ["scancel 7_0"]), ("+", [])])
def test_an_idle_part_of_a_slurm_job_does_not_cancel_the_rest(open_books, mark, commands):
    books, parts = open_books(now=T0), [slurm(7 + n, alias=f"7{mark}{n}") for n in range(2)]
    run(books, Host(), HOUR, [card(0, 0.0, 0), card(1, 0.8, 1)], parts, STEP)
    assert [alert.details["command"] for alert in alerts(books)] == commands


def test_a_job_whose_engine_has_gone_is_idle_only_since_then(open_books):
    books, host = open_books(now=T0), Host()
    serving = replace(slurm(7), name="llama", model="llama")
    run(books, host, STEP, [card(0, 0.0)], [slurm(7)], STEP)
    run(books, host, 2 * HOUR, [card(0, 0.8)], [serving], STEP)
    run(books, host, 2 * STEP, [card(0, 0.0)], [slurm(7)], STEP)
    assert alerts(books) == []
    run(books, host, 2 * STEP, [card(0, 0.0)], [slurm(7)], STEP)
    assert [alert.details["idle_seconds"] for alert in alerts(books)] == [HOUR]


def test_a_report_frees_each_users_jobs_of_one_name(open_books):
    books, shells = open_books(now=T0), [slurm(1, "bash", "ann"), slurm(2, "bash", "bob")]
    run(books, Host(), 2 * HOUR, [card(0, 0.0, 0), card(1, 0.0, 1)], shells, STEP)
    assert len(alerts(books)) == 2
    (finding,) = books.report().findings
    assert sorted(re.findall(r"scancel \d", finding["summary"])) == ["scancel 1", "scancel 2"]


@pytest.mark.parametrize("way", ["annotation", "list"])
def test_an_exemption_mutes_both_idle_rules_until_its_date(open_books, tmp_path, way):
    allow = "[{match: {namespace: prod, workload: ch*}, until: 2026-03-02T02:00:00Z}]"
    (rules := tmp_path / "rules.yaml").write_text(
        "shipped: true\nrules:\n- {name: HeldButIdle, kind: held_idle, "
        f"allow: {allow if way == 'list' else []}}}"
    )
    books, host = open_books(now=T0, toml=f'rules = "{rules}"\n'), Host()
    standby = [pod("a", exempt_until_ms=(T0 + 2 * HOUR) * 1000 if way == "annotation" else None)]
    run(books, host, 6 * STEP, [card(0, 0.0)], standby, STEP)
    assert [a.muted_by for a in alerts(books)] == ["its exemption until 2026-03-02T02:00:00+00:00"]
    assert [a.muted_by for a in alerts(books, "low_utilization")] == ["HeldButIdle on chat"]
    run(books, host, HOUR, [card(0, 0.0)], standby, STEP)
    assert [a.muted_by for a in alerts(books)] == [""]
    assert [a.muted_by for a in alerts(books, "low_utilization")] == ["HeldButIdle on chat"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{match: {user: ann}}", "until"),
        ("{match: {user: ann}, until: 30d}", "write a date"),
        ("{match: {teams: a}, until: 2026-07-01}", "did you mean team"),
    ],
)
def test_an_exemption_needs_a_date_and_real_labels(entry, message):
    with pytest.raises(InputError, match=message):
        parse_rules(f"rules:\n- {{kind: held_idle, allow: [{entry}]}}", "rules.yaml")


def test_commands_keep_names_as_single_words_that_are_no_options():
    odd = Job("kubernetes", "uid", "a b;'c'", "--all", "$(x)", kind="Deployment")
    assert shlex.split(free_command([odd], 0)) == [
        *("kubectl", "--namespace=$(x)", "scale", "deployment/--all", "--replicas=0"),
        "--current-replicas=1",
    ]
    assert shlex.split(free_command([odd._replace(kind="")], 0))[2:] == ["delete", "pod/a b;'c'"]
    nightly = Job("kubernetes", "uid", "etl-2901-0-x7k2p", "etl", "data", kind="CronJob")
    nightly = nightly._replace(controller="etl-2901")
    assert free_command([nightly], 0) == "kubectl --namespace=data delete job/etl-2901"
    assert free_command([Job("slurm", "--user=root"), Job("slurm", "12_3")], 0) == "scancel 12_3"
