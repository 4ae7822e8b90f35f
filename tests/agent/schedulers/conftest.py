import pytest

from tests.support.kubelet import Kubelet


@pytest.fixture
def kubelet(host):
    """The kubelet of `host`."""
    with Kubelet() as kubelet:
        host.values = {"kubernetes": {"pod_resources_socket": kubelet.socket}}
        yield kubelet
