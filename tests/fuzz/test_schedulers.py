"""Whatever a kubelet, the API server or Slurm says, it gives sound holders or a named problem."""

import contextlib
import json
import socket
import tempfile
import threading
from pathlib import Path

import msgspec
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from hypothesis import example, given
from hypothesis import strategies as st

from fleet_agent.schedulers import gres
from fleet_agent.schedulers.allocations import Grant, SchedulerError, read_exemption
from fleet_agent.schedulers.kubelet import Kubelet, claim_grant
from fleet_agent.schedulers.pods import read_pod
from fleet_core.errors import InputError
from fleet_core.messages import Workload
from tests.fuzz.damage import damaged_bytes, damaged_json, damaged_text, fuzz
from tests.fuzz.test_agent import delivered
from tests.support import kubelet

HELD = {
    "ml/chat-0": {"nvidia.com/gpu": ["GPU-1"], "google.com/tpu": ["3"]},
    "ml/tune": {"gpu.nvidia.com": ["gpu-0-mig-3g40gb-9", "k8s.gpu.nvidia.com/device=gpu-1"]},
}
POD = {
    "metadata": {
        "name": "report-29000000-x7k2p",
        "namespace": "ml",
        "uid": "1",
        "labels": {"team": "ads", "pod-template-hash": "5d9c"},
        "annotations": {"fleetctl/exempt-until": "2027-01-31"},
        "ownerReferences": [{"kind": "Job", "name": "report-29000000", "controller": True}],
    },
    "status": {"phase": "Running", "startTime": "2026-03-01T00:00:00Z", "podIP": "10.0.0.1"},
}
GRES = "gpu:h100:2(IDX:0,2-3),shard:3(0/4,3/4),gres/mps:1K(IDX:1),gpu:(null):0(IDX:N/A)"
GRES_CONF = "NodeName=n[1-2] Name=gpu File=/dev/nvidia[0-3] # cards\nName=gpu File=/dev/kfd7\n"


def list_reply():
    stand_in = kubelet.Kubelet()
    stand_in.pods = HELD
    return stand_in.reply("List")


def answer(body):
    """Return the bytes with which a gRPC server answers the first call of a connection."""
    client, server = H2Connection(), H2Connection(H2Configuration(client_side=False))
    client.initiate_connection()
    asked = {":method": "POST", ":scheme": "http", ":path": "/", ":authority": "localhost"}
    client.send_headers(1, list(asked.items()), end_stream=True)
    server.initiate_connection()
    server.receive_data(client.data_to_send())
    server.send_headers(1, [(":status", "200")])
    server.send_data(1, b"\0" + len(body).to_bytes(4) + body)
    server.send_headers(1, [("grpc-status", "0")], end_stream=True)
    return server.data_to_send()


class Recording:
    """A socket of the test's own, which answers each connection with `data`."""

    def __init__(self, folder):
        self.path, self.data = Path(folder, "kubelet.sock"), b""
        self.listener = socket.create_server(str(self.path), family=socket.AF_UNIX)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                with self.listener.accept()[0] as channel, contextlib.suppress(ConnectionError):
                    channel.sendall(self.data)
                    channel.shutdown(socket.SHUT_WR)
                    while channel.recv(65536):
                        pass


@pytest.fixture(scope="module")
def recording():
    with tempfile.TemporaryDirectory() as folder:
        made = Recording(folder)
        with made.listener:
            yield made
            made.listener.shutdown(socket.SHUT_RDWR)


def granted(recording, data):
    recording.data, asking = data, Kubelet(recording.path)
    asking.ask()
    return [
        each if isinstance(each, Grant) else claim_grant(each, "")
        for held in asking.granted.values()
        for each in held
    ]


def test_the_undamaged_reply_is_read(recording):
    names = {grant.name for grant in granted(recording, answer(list_reply()))}
    assert names == {"GPU-1", "tpu-3", "nvidia0", "nvidia1"}


@fuzz
@given(data=damaged_bytes(answer(list_reply())) | damaged_bytes(list_reply()).map(answer))
def test_kubelet_replies(recording, data):
    with contextlib.suppress(SchedulerError):
        assert all(0 < grant.fraction <= 1 for grant in granted(recording, data))


@fuzz
@example(json.dumps(POD))
@given(damaged_json(POD).map(json.dumps) | damaged_text(json.dumps(POD)))
def test_pods(text):
    try:
        owner = read_pod(text.encode(errors="replace"), {"team": "team"}).owner
    except (msgspec.DecodeError, ValueError):  # the watch names these, and lists again
        return
    (workload,) = delivered(workloads=(Workload(owner.name, holder=owner.holder),)).workloads
    assert workload.holder.scheduler == "kubernetes"


@fuzz
@given(st.sampled_from(["2027-01-31", "2027-01-31T10:00+01:00"]).flatmap(damaged_text))
def test_exemptions(text):
    until, note = read_exemption(text, "pod")
    assert (until is None) == bool(note)


@fuzz
@given(damaged_text(GRES), damaged_text(GRES_CONF))
def test_slurms_notations(used, conf):
    assert all(0 <= part <= 1 for part in gres.fractions(used, {"gpu": 4, "shard": 16}).values())
    with contextlib.suppress(InputError):
        assert not any("/" in name for name in gres.device_files(conf, "n1"))
