"""`fleetctl import` and `fleetctl prices`, as their user runs them."""

import gzip
import subprocess

import pytest

from tests.collector.importing.books import COLUMNS, row
from tests.support.books import Books, Host, gpu, price_list
from tests.support.processes import FLEETCTL, fleetctl, fleetctl_json

PRICES = price_list("H100-SXM,2,device-hour", ",12,host-hour,,,,b", ",1,host-hour,,,,B")
DAY = [
    row(900 * step, device, host=host, workload=host, utilization_pct=busy)
    for step in range(96)
    for host, busy in (("a", 0), ("b", 80))
    for device in (0, 1)
    if host == "a" or not 40 <= step < 44
]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "prices.csv").write_text(PRICES)
    (tmp_path / "rows.csv").write_text("\n".join([COLUMNS, *DAY]))
    (tmp_path / "collector.toml").write_text('state_dir = "state"\nprices = "prices.csv"\n')
    return ("--config", tmp_path / "collector.toml")


def test_a_day_is_imported_reported_and_explained(tmp_path, config):
    said = fleetctl("import", tmp_path / "rows.csv", *config).stdout
    assert "Booked 94 device-hours as batch 1." in said
    assert "Left out 1 host-hours in 1 gap" in said

    report = fleetctl_json(*said.splitlines()[-1].split()[2:])
    assert report["total"]["cost"] == pytest.approx(48 * 2 + 23 * 12)
    assert [(f["kind"], f["subject"]) for f in report["findings"]] == [("low_utilization", "a")]

    piped = subprocess.run(
        [*FLEETCTL, "import", "-", "--bill-gaps", "1h", *config],
        input=gzip.compress((tmp_path / "rows.csv").read_bytes()),
        capture_output=True,
        check=True,
    )
    assert b"Skipped 94 device-hours already booked.\nBilled 2 device-hours" in piped.stdout

    listed = fleetctl_json("prices", *config)
    quotes = [
        (q["host"], q["devices"], q["per_device_hour"], q["source"]) for q in listed["devices"]
    ]
    assert quotes == [("a", 2, 2, "prices.csv line 2"), ("b", 2, 6, "prices.csv line 3")]
    assert listed["warnings"] == [
        "prices.csv line 4 (any device on B) matches no known device; did you mean b?"
    ]


def test_unpriced_time_is_not_said_to_leave_the_spend_as_it_was(tmp_path, config):
    rows = [row(900 * step, accelerator="Mystery 9000") for step in range(8)]
    (path := tmp_path / "rows.csv").write_text("\n".join([COLUMNS, *rows]))
    for command, hours in (
        (("import", path, "--dry-run"), "would have 2 more"),
        (("import", path), "has 2 more"),
        (("imports", "undo", 1, "--dry-run"), "would have 2 fewer"),
    ):
        said = fleetctl(*command, *config).stdout
        assert f"{hours} device-hours" in said
        assert "unknown, not zero" in said
        assert "as it was" not in said
    assert "stays as it was" in fleetctl("import", path, *config).stdout  # it adds no time


def test_a_refusal_is_one_message_and_leaves_no_state(tmp_path, config):
    (tmp_path / "rows.csv").write_text("\n".join([COLUMNS, *DAY, row(0, 2, power_watts="hot")]))
    result = fleetctl("import", tmp_path / "rows.csv", *config, status=2)
    assert "rows.csv: line 378: power_watts 'hot' is not a number" in result.stderr
    assert not result.stdout
    assert not (tmp_path / "state").exists()


def test_prices_are_shown_before_any_data(config):
    assert "any device on b" in fleetctl("prices", *config).stdout
    tried = fleetctl_json("prices", *config, "--accelerator", "l4", "--host", "b", "--devices", 4)
    assert [(q["accelerator"], q["per_device_hour"]) for q in tried["devices"]] == [("L4", 3)]


def test_live_hosts_get_list_prices_or_none(tmp_path):
    with Books(tmp_path, now=2**31, hosts="host,site\nh1,[bold]x\n") as books:
        books.send(Host(start=2**31 - 60).sample(60, [gpu(0), gpu(1, name="NVIDIA H100")]))
    said = fleetctl("prices", "--config", books.config, env={"COLUMNS": "200"}).stdout
    assert "list price $8.9706, the median of aws, azure, crusoe, gcp" in said
    assert "not in the catalogue; did you mean H100-" in said
    assert "[bold]x" in said


def test_the_catalogue_is_listed_with_its_sources(config):
    said = fleetctl("prices", *config, "--catalogue", "--accelerator", "TPU v6e").stdout
    assert all(text in said for text in ("120-300", "0.39 to 2.7", "2024-12-23", "MPL-2.0"))
    assert len(fleetctl_json("prices", *config, "--catalogue")["accelerators"]) == 107
