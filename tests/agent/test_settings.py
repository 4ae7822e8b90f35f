import pytest

from fleet_agent.settings import load_settings
from fleet_core.errors import InputError


def test_reads_a_file_with_paths_beside_it(tmp_path):
    (path := tmp_path / "agent.toml").write_text("""
        host = "gpu-01"
        interval = "1m"
        state_dir = "state"
        [labels]
        site = "ams1"
        [[engines]]
        url = "http://127.0.0.1:8000"
        devices = [0, "GPU-1"]
    """)
    settings = load_settings(path)
    assert (settings.origin, settings.interval) == (("ams1", "gpu-01"), 60)
    assert (settings.state_dir, settings.engines[0].devices) == (tmp_path / "state", (0, "GPU-1"))
    assert settings.spool.max_age == 72 * 3600


def test_any_other_key_under_labels_is_the_users_own(tmp_path):
    (path := tmp_path / "agent.toml").write_text('[labels]\nTeam = "ads"\nCost-Centre = 42')
    labels = load_settings(path).labels
    assert (labels.team, labels.own) == ("ads", {"cost_centre": "42"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('interval = "500ms"', "interval: must be from 1s to 1h"),
        ('[labels]\ntaem = "a"', "did you mean team"),
        ('[labels]\nworkload = "a"', "'workload' is built in"),
        ('[labels]\napp.name = "a"', "its key too if it has a dot"),
        ('[[workloads]]\nunit = "a"\nlabels = "b"', "labels: write a table"),
        ('host = " "', "host: String should have at least 1"),
        ('[[engines]]\nurl = "localhost:8000"', r"engines\[1\].url: write an address like"),
        ('[[engines]]\nurl = "http://a"\ndevice = [0]', "did you mean devices"),
        ('[[workloads]]\nteam = "a"', r"workloads\[1\]: say what it matches"),
        ('[[workloads]]\nunit = "a"', "say what it sets"),
        (
            '[[engines]]\nurl = "http://localhost:1"\n[[engines]]\nurl = "http://127.0.0.1:1/metrics"',
            "entries 1 and 2 are one server",
        ),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, text, message):
    (path := tmp_path / "agent.toml").write_text(text)
    with pytest.raises(InputError, match=f"agent.toml: .*{message}"):
        load_settings(path)
