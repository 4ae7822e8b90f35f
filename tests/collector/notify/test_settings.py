"""Mistakes in a [[notify]] table are named, and its secrets are not."""

import tomllib
from datetime import UTC, datetime

import pytest

from fleet_collector.notify.receivers import build_receivers
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_collector.settings.schedule import next_time, parse_cron
from fleet_core.errors import InputError
from fleet_core.settings import Settings, load

URL = 'url = "http://127.0.0.1"\n'


class Config(Settings):
    notify: list[NotifySettings]


def read(tmp_path, table):
    return load(Config, tmp_path / "collector.toml", tomllib.loads(f"[[notify]]\n{table}")).notify


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('type = "slack"', "slack needs url or url_file"),
        ('type = "pagerduty"', "pagerduty needs routing_key_file"),
        ('type = "pagerduty"\nrouting_key = "hush"', r"routing_key: the key has 4 characters"),
        (URL + 'routing_key = "hush"', 'needs type = "pagerduty"'),
        ('url = "hooks.example/hush"', "url: write an address like"),
        (URL + 'url_file = "url"', "not both"),
        (URL + 'type = "slack"\nheartbeat = true', "would reach a person"),
        (URL + 'severity = "critical"', "did you mean severities"),
        (URL + 'severities = ["page"]', "'warning'"),
        (URL + 'digest = "weekly"', "not a crontab line"),
        (URL + 'digest = "0 9 * * 9"', "not a crontab line"),
        (URL + 'timezone = "Amsterdam"', "Europe/Amsterdam"),
        (URL + 'ca_file = "absent"', "ca_file: cannot load"),
        (f'{URL}name = "a"\n[[notify]]\n{URL}name = "a"', "another receiver is called 'a'"),
    ],
)
def test_mistakes(tmp_path, table, complaint):
    with pytest.raises(InputError, match=rf"notify\[\d\].*{complaint}") as caught:
        build_receivers(read(tmp_path, table), LinkSettings())
    assert "hush" not in str(caught.value).replace(str(tmp_path), "")


def test_a_secret_is_needed_only_to_send(tmp_path):
    entries = read(tmp_path, 'type = "Slack"\nurl_file = "slack.url"')
    with pytest.raises(InputError, match=r"notify\[1\].url_file: .*slack.url: No such file"):
        build_receivers(entries, LinkSettings())


@pytest.mark.parametrize(
    ("line", "days"),
    [
        ("0 9 * * mon", [2, 9, 16]),
        ("0 9 * * 1", [2, 9, 16]),
        ("0 9 * * 0", [8, 15, 22]),
        ("0 9 * * 7", [8, 15, 22]),
        ("0 9 * * FRI-SUN", [6, 7, 8]),
        ("0 9 * * */3", [4, 7, 8]),
        ("0 9 * * *", [2, 3, 4]),
        ("0 9 4 * mon", [2, 4, 9]),
    ],
)
def test_the_schedule_reads_as_cron_reads_it(line, days):
    moment = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()  # a Sunday
    for day in days:
        moment = next_time(parse_cron(line), moment)
        assert moment == datetime(2026, 3, day, 9, tzinfo=UTC).timestamp()
