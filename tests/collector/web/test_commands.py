"""The reading commands, on the collector's host and with --url."""

import importlib
import re

import pytest
from pydantic import SecretStr
from typer.testing import CliRunner

from fleet_collector.web.questions import AskHosts, AskStatus, AskTop
from fleet_core.errors import InputError
from fleet_core.units import format_time
from fleetctl.remote import connect
from tests.support.pages import Pages
from tests.support.processes import fleetctl, free_port
from tests.support.web import server


def run(name, *arguments):
    app = importlib.import_module(f"fleetctl.commands.{name}").app
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"report RANGE --by workload --by day --tz Asia/Kolkata --format {kind}"
            for kind in ("table", "json", "csv", "markdown", "focus", "html")
        ),
        "report RANGE --team=-lab --team ads --spread-unassigned --limit 1",
        "racks RANGE --host-watts 10",
        "racks RANGE --format json",
        "advise RANGE",
        "explain RANGE --by workload --format html",
        "commit RANGE --price H100=1.5 --devices 2 --accelerator H100",
        "advise chat RANGE --format json",
        "alerts --all --format json",
        "alerts history RANGE",
        "silence list",
    ],
)
def test_a_command_prints_the_same_with_a_url(fleet, url, command):
    span = f"--since {format_time(fleet.start)} --until {format_time(fleet.now - 900)}"
    words = command.replace("RANGE", span).split()
    local, remote = run(*words, "--config", fleet.config), run(*words, "--url", url)
    assert len(local.stdout) > 20
    assert remote.stdout_bytes == local.stdout_bytes
    if words[0] == "report":
        assert remote.stderr == local.stderr


@pytest.mark.parametrize("question", [AskHosts(), AskStatus(), AskTop()])
def test_what_depends_on_the_time_is_the_same_at_the_same_time(fleet, url, question):
    assert connect(None, url, None).ask(question) == question.answer(fleet.settings, fleet.now)


def test_hosts_status_and_top_take_a_url(url):
    assert re.search(
        r"a +ams +r1 +- +4 H100-SXM +reporting +0s ago", run("hosts", "--url", url).stdout
    )
    assert "3 reporting" in run("status", "--check", "--url", url).stdout
    assert "$14.00/h" in run("top", "--url", url).stdout


def test_a_silence_is_made_and_ended_from_elsewhere(url):
    said = run("silence", "--url", url, "add", "rack=r1", "--for", "1h").stdout
    assert "matches 2 firing alerts" in " ".join(said.split())
    assert "It covers 1 of 3 known hosts." in " ".join(said.split())
    run("silence", "expire", said.split()[1], "--url", url)
    said = run("silence", "--url", url, "add", "host=aa").stdout
    assert "covers 0 of 3 known hosts. No host has host=aa; did you mean a?" in " ".join(
        said.split()
    )
    run("silence", "expire", said.split()[1], "--url", url)
    assert run("silence", "--url", url, "--format", "json").stdout.count("r1") == 0


def test_bad_input_reads_the_same_from_elsewhere(fleet, url):
    errors = {
        fleetctl("report", "--by", "teem", *place, status=2).stderr
        for place in (("--config", fleet.config), ("--url", url))
    }
    assert errors == {
        "fleetctl: --by: unknown dimension 'teem'; did you mean team? The known ones are team, "
        "workload, model, accelerator, site, rack, host, purpose, plan, job, namespace, "
        "provider, user, day, month. List a label that is yet to come under known_labels in "
        "collector.toml\n"
    }


def test_a_command_that_cannot_act_elsewhere_does_not_act_here(url):
    with pytest.raises(InputError, match="has no --url"):
        run("hosts", "--url", url, "retire", "a")


def test_the_token_comes_from_a_file_or_the_environment(fleet, tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("right\n")
    monkeypatch.delenv("FLEETCTL_TOKEN", raising=False)
    with server(fleet, token=SecretStr("right")) as url:
        with pytest.raises(InputError, match="needs a token; set FLEETCTL_TOKEN"):
            run("hosts", "--url", url)
        monkeypatch.setenv("FLEETCTL_TOKEN", "wrong")
        with pytest.raises(InputError, match="refused the token"):
            run("hosts", "--url", url)
        assert "reporting" in run("hosts", "--url", url, "--token-file", file, "list").stdout
        monkeypatch.setenv("FLEETCTL_TOKEN", "right")
        assert "reporting" in run("hosts", "--url", url).stdout


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--url", "ftp://127.0.0.1"], "write an address like"),
        (["--url", "http://me:secret@127.0.0.1"], "give the token in FLEETCTL_TOKEN"),
        (["--url", "127.0.0.1", "--config", "collector.toml"], "not both"),
        (["--token-file", "token"], "needs --url"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, said):
    with pytest.raises(InputError, match=said) as caught:
        run("status", *options)
    assert "secret" not in str(caught.value)


def test_an_address_that_is_no_collector_is_named(tmp_path):
    with pytest.raises(InputError, match="Connection refused; check that the collector runs"):
        run("status", "--url", f"127.0.0.1:{free_port()}")
    login = "<html>Please log in</html>"
    (output := tmp_path / "report.csv").write_text("last month")
    with Pages({"/api/v1/status": login, "/api/v1/export": login}) as pages:
        for words in (["status"], ["report", "-o", output], ["top"]):
            with pytest.raises(InputError, match=r"check (the address|that this is)"):
                run(*words, "--url", pages.url)
    assert output.read_text() == "last month"


@pytest.mark.parametrize(
    ("name", "start"),
    [("r.HTML", "<!doctype"), ("r.md", "# Fleet"), ("r.csv", "team,"), ("r.txt", "Fleet cost")],
)
def test_the_name_of_the_output_chooses_the_format(fleet, tmp_path, name, start):
    assert run("report", "-c", fleet.config, "-o", tmp_path / name).stdout == ""
    assert (tmp_path / name).read_text().startswith(start)


@pytest.mark.parametrize(("name", "instead"), [("r.xlsx", ".csv"), ("r.PDF", ".html")])
def test_text_is_not_saved_under_the_name_of_a_binary_format(fleet, tmp_path, name, instead):
    with pytest.raises(InputError, match=f"write an? {instead}"):
        run("report", "-c", fleet.config, "-o", tmp_path / name)
    assert not (tmp_path / name).exists()


def test_an_output_that_cannot_be_written_is_named(fleet, tmp_path):
    with pytest.raises(InputError, match=r"--output: cannot write .*No such file"):
        run("report", "-c", fleet.config, "-o", tmp_path / "missing" / "r.json")


def test_a_spreadsheet_export_warns_of_unpriced_hours_on_stderr(fleet):
    result = run("report", "-c", fleet.config, "--format", "focus")
    assert "2 device-hours UNPRICED" in result.stderr


def test_a_bad_refresh_names_its_option():
    with pytest.raises(InputError, match="--every: 'soon'"):
        run("top", "--every", "soon")
