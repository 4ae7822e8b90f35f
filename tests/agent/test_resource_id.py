"""An agent learns its id on the bill from a label or a local file."""

import pytest

from fleet_agent.host import sample_once
from fleet_agent.settings import load_settings


@pytest.mark.parametrize(
    ("label", "firmware", "cloud_init", "expected"),
    [
        ("vm-7", "i-0af01c0123456789a", "1", "vm-7"),
        ("", "i-0af01c0123456789a", "i-0bbbbbbbb", "i-0af01c0123456789a"),
        ("", "Default string", "4567890123456789012", "4567890123456789012"),
        ("", "", "iid-datasource-none", ""),
        ("", "", "x" * 300, ""),
    ],
)
async def test_a_label_beats_the_firmware_which_beats_cloud_init(
    tmp_path, label, firmware, cloud_init, expected
):
    (tmp_path / "class/dmi/id").mkdir(parents=True)
    (tmp_path / "class/dmi/id/board_asset_tag").write_text(f"{firmware}\n")
    (tmp_path / "instance-id").write_text(f"{cloud_init}\n")
    (config := tmp_path / "agent.toml").write_text(
        f'resource_id_file = "instance-id"\n[labels]\nresource_id = "{label}"\n'
        '[devices]\nsys_root = "."\nproc_root = "."\nsources = []\n[discovery]\nenabled = false\n'
    )
    sample = await sample_once(load_settings(config), 0.01)
    assert (sample.resource_id, sample.labels) == (expected, {})
