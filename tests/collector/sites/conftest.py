import contextlib

import pytest

from tests.collector.sites.support import Fleet, Station


@pytest.fixture(scope="package")
def stations(tmp_path_factory):
    """Two collectors, the first with TLS. Tests swap their ledgers, which saves starting more."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Station(tmp_path_factory.mktemp("station"), tls=tls))
            for tls in (True, False)
        ]


@pytest.fixture
def fleet(stations, tmp_path):
    with Fleet(tmp_path, stations) as made:
        yield made
