import itertools
import time

import pytest

from fleet_core.units import DAY
from tests.collector.prometheus.support import Case
from tests.support.servers import Prometheus, VictoriaMetrics

# Each test has days of its own in the shared servers, too far apart to see each other's series.
_STARTS = itertools.count(int(time.time()) // DAY * DAY - 600 * DAY, 5 * DAY)


@pytest.fixture(scope="package")
def prometheus(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus")) as server:
        yield server


@pytest.fixture(scope="package")
def victoria_history(tmp_path_factory):
    with VictoriaMetrics(tmp_path_factory.mktemp("victoria")) as server:
        yield server


@pytest.fixture
def new_case(tmp_path, capsys, monkeypatch):
    def new(server, name="case", start=None):
        return Case(server, start or next(_STARTS), tmp_path / name, capsys, monkeypatch)

    return new


@pytest.fixture
def case(prometheus, new_case):
    return new_case(prometheus)


@pytest.fixture(params=["prometheus", "victoria_history"])
def either(request, new_case):
    return new_case(request.getfixturevalue(request.param))
