"""This machine's id on its cloud's bill. No metadata service is asked."""

import re

from fleet_agent.devices.sysfs import read_text
from fleet_agent.settings import AgentSettings
from fleet_core.messages import MAX_LABEL_LENGTH

_EC2 = re.compile(r"i-[0-9a-f]{8,17}")
# Without a cloud, cloud-init gives every machine the same id.
_STATED = re.compile(rf"(?!iid-|nocloud)[!-~]{{1,{MAX_LABEL_LENGTH}}}")


def find_resource_id(settings: AgentSettings) -> str:
    """Return the label, else EC2's id in the firmware, else cloud-init's, else nothing."""
    tag = read_text(str(settings.devices.sys_root), "class/dmi/id/board_asset_tag")
    found = _EC2.fullmatch(tag) or _STATED.fullmatch(read_text(str(settings.resource_id_file)))
    return settings.labels.resource_id or (found[0] if found else "")
