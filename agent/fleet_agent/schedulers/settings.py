"""The `[kubernetes]` and `[slurm]` tables of the agent's configuration."""

import os
import shutil
import socket
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from fleet_core.errors import InputError
from fleet_core.labels import WELL_KNOWN, check_labels, label_key, spell_key
from fleet_core.settings import ConfigPath, Duration, Section, check_url

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_SLURM_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", "/usr/local/etc")


def _usual_socket() -> Path:
    return Path(os.environ.get("KUBELET_DIR", "/var/lib/kubelet"), "pod-resources/kubelet.sock")


def _cluster_url() -> str:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    return f"https://{f'[{host}]' if ':' in host else host}:{port or 443}" if host else ""


def _pod_labels(listed: object) -> dict[str, str]:
    if isinstance(listed, list | tuple):
        listed = {str(name): name for name in listed}
    if not isinstance(listed, dict) or not all(isinstance(v, str) for v in listed.values()):
        raise InputError('write a list such as ["project"], or { app = "app.kubernetes.io/name" }')
    labels = check_labels(listed, lambda k: "team" if spell_key(k) == "team" else label_key(k))
    if len(labels.keys() - {"team", *WELL_KNOWN}) > 13:
        raise InputError("list at most 13, besides team, namespace, user and job")
    return labels


class KubernetesSettings(Section):
    """The kubelet says which pod holds each device, and the API server whose pod it is."""

    enabled: bool | None = Field(
        None, description="Default: on where `pod_resources_socket` is set, or can be opened."
    )
    pod_resources_socket: ConfigPath = Field(
        default_factory=_usual_socket,
        description="Default: pod-resources/kubelet.sock in `$KUBELET_DIR` or /var/lib/kubelet.",
    )
    api_url: Annotated[str, AfterValidator(lambda url: url and check_url(url).rstrip("/"))] = Field(
        default_factory=_cluster_url,
        description='The API server, or `""` for none. Default: in a pod, its own cluster\'s.',
        repr=False,
    )
    token_file: ConfigPath = Field(_ACCOUNT / "token", description="Read anew for each request.")
    ca_file: ConfigPath = Field(_ACCOUNT / "ca.crt", description="The API server's authority.")
    node: str = Field("", description="This node's name. Default: `host`.")
    pod_labels: Annotated[dict[str, str], BeforeValidator(_pod_labels)] = Field(
        {},
        description='Labels or annotations to keep, as `["project"]` or `{ app = '
        '"app.kubernetes.io/name" }`. One kept as `team` or `user` says who pays or who runs it.',
    )

    @property
    def has_kubelet(self) -> bool:
        """Whether to ask a kubelet."""
        if self.enabled is not None:
            return self.enabled
        chosen = "pod_resources_socket" in self.model_fields_set
        # One that can never answer would leave every idle device's holder unknown for good.
        return chosen or os.access(self.pod_resources_socket, os.W_OK, effective_ids=True)


class SlurmSettings(Section):
    """slurmctld says which job holds each GPU or shard."""

    enabled: bool | None = Field(
        None, description="Default: on where there is a slurm.conf, and `scontrol` is on PATH."
    )
    node: str = Field(
        default_factory=lambda: socket.gethostname().partition(".")[0],
        pattern=r"^\w[\w.-]*$",
        description="This node's name. Default: the system's, up to its first dot.",
    )
    every: Duration = Field(
        60,
        ge=1,
        description="How often to ask about the node. A job with a step here is seen at once.",
    )
    devices: tuple[int | str, ...] = Field(
        (),
        description="Indexes or ids of the devices, in the order of Slurm's GPUs. "
        "Default: as in gres.conf, or else in the driver's order.",
    )

    @property
    def folder(self) -> Path | None:
        """Where slurm.conf and gres.conf are."""
        given = os.environ.get("SLURM_CONF")
        files = [Path(given)] if given else [Path(each, "slurm.conf") for each in _SLURM_FOLDERS]
        return next((file.parent for file in files if os.access(file, os.F_OK)), None)

    @property
    def wanted(self) -> bool:
        """Whether to ask Slurm."""
        if self.enabled is not None:
            return self.enabled
        return bool(self.folder and shutil.which("scontrol"))
