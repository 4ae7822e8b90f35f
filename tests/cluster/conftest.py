"""One Kubernetes control plane and one Slurm for the session."""

import pytest

from tests.cluster.nodes import Node, chart_token
from tests.support.kubernetes import Kubernetes
from tests.support.slurm import Slurm


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    """Shared by all tests, so use a namespace and a node of your own."""
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _slurm():
    with Slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(_slurm):
    """A Slurm with four GPUs of four shards each, and no jobs."""
    yield _slurm
    _slurm.cancel_all()


@pytest.fixture(scope="session")
def agent_token(kubernetes):
    return chart_token(kubernetes)


@pytest.fixture
def node(kubernetes, agent_token):
    with Node(kubernetes, agent_token) as node:
        yield node
