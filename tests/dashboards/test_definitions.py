"""The committed JSON is current and well formed, and `fleetctl dashboards` writes it out."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import yaml

from tests.dashboards.grafana import DASHBOARDS
from tests.support.processes import REPO, fleetctl, fleetctl_json

each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def check_drift(*folder):
    command = [sys.executable, "-m", "dashboards", "--check", *folder]
    return subprocess.run(command, cwd=REPO, capture_output=True, text=True)


def test_the_json_matches_its_source():
    result = check_drift()
    assert result.returncode == 0, result.stderr


def test_an_edited_a_missing_and_a_stray_file_are_each_drift(tmp_path):
    folder = shutil.copytree(REPO / "dashboards/json", tmp_path / "json")
    (folder / "fleet-cost.json").write_text("{}")
    (folder / "fleet-host.json").rename(folder / "stray.json")
    result = check_drift(folder)
    assert result.returncode == 1
    assert result.stderr.startswith("fleet-cost.json, fleet-host.json, stray.json: out of date")


@each_dashboard
def test_panels_tile_the_grid_without_overlap_or_holes(dashboard):
    cells = Counter(
        (x, y)
        for box in (panel["gridPos"] for panel in dashboard["panels"])
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    )
    height = max(y for _, y in cells) + 1
    assert cells == {(x, y): 1 for x in range(24) for y in range(height)}


@each_dashboard
def test_each_panel_has_its_own_id_and_title_a_description_and_units(dashboard):
    panels = dashboard["panels"]
    assert len({p["id"] for p in panels}) == len({p["title"] for p in panels}) == len(panels)
    for panel in panels:
        assert re.fullmatch(r".{10,160}\.", panel["description"]), panel["title"]
        assert panel["datasource"] == {"type": "influxdb", "uid": "${datasource}"}
        config = panel["fieldConfig"]
        with_unit = {
            override["matcher"]["options"]
            for override in config["overrides"]
            if any(setting["id"] == "unit" for setting in override["properties"])
        }
        columns = set(re.findall(r'AS "([^"]+)"', panel["targets"][0]["query"]))
        assert config["defaults"].get("unit") or columns <= with_unit, panel["title"]


@each_dashboard
def test_queries_keep_to_what_every_influxdb_and_grafana_accept(dashboard):
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            assert target["rawQuery"] is True
            assert not re.search(r";|\b(SLIMIT|SOFFSET|INTO|SERIES|CARDINALITY)\b", target["query"])
            assert not re.search(r"mean\([^)]*\) */", target["query"])


@each_dashboard
def test_links_lead_to_a_dashboard_that_has_their_variable(dashboard):
    links = re.findall(r'"url": "/d/([\w-]+)\?[^"]*&var-(\w+)=', json.dumps(dashboard))
    assert links
    for uid, name in links:
        names = [variable["name"] for variable in DASHBOARDS[uid]["templating"]["list"]]
        assert {name, "site", "team", "accelerator", "workload"} <= set(names)


@each_dashboard
def test_links_keep_the_data_source_and_the_database(dashboard):
    for link in re.findall(r'"url": "(/d/[^"]*)"', json.dumps(dashboard)):
        assert "${datasource:queryparam}&${database:queryparam}" in link


def test_the_command_fills_in_the_collectors_settings_and_no_secret(tmp_path):
    config = tmp_path / "collector.toml"
    config.write_text(
        'currency = "EUR"\n[influxdb]\nurl = "http://me:hunter2@127.0.0.1:1"\n'
        "database = 'a \"b\": $c'\n"
    )
    folder = tmp_path / "my #1: folder"
    written = fleetctl_json("dashboards", folder, "--config", config)["files"]

    assert len(written) == len(DASHBOARDS) + 4
    overview = (folder / "json/fleet-cost.json").read_text()
    assert json.loads(overview)["panels"][0]["fieldConfig"]["defaults"]["unit"] == "currency:€"
    assert "USD" not in overview
    (provider,) = yaml.safe_load((folder / "provisioning/dashboards.yaml").read_text())["providers"]
    assert provider["options"]["path"] == str(folder / "json")
    for version in (1, 2, 3):
        text = (folder / f"provisioning/influxdb-{version}.yaml").read_text()
        (source,) = yaml.safe_load(text)["datasources"]
        assert source["url"] == "http://127.0.0.1:1"
        assert source["jsonData"]["dbName"] == 'a "b": $$c'
        assert "hunter2" not in text


def test_the_command_keeps_a_users_edits_unless_forced(tmp_path):
    (tmp_path / "collector.toml").touch()
    command = ("dashboards", tmp_path, "--config", tmp_path / "collector.toml")
    edited = tmp_path / "json/fleet-cost.json"
    edited.parent.mkdir()
    edited.write_text("mine")
    assert "--force" in fleetctl(*command, status=2).stderr
    assert edited.read_text() == "mine"
    fleetctl(*command, "--force")
    assert json.loads(edited.read_text()) == DASHBOARDS["fleet-cost"]
