"""Fixtures for real servers, and seeded property tests."""

import contextlib
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import Influx, Mosquitto, VictoriaMetrics

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# As `fleetctl` sets it. Idle BLAS threads spin, and take a core from the other tests.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    """Keep the garbage collector from walking every imported module again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("FLEET_", "COLUMNS"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path / "mosquitto") as server:
        yield server


@pytest.fixture(scope="session")
def influx(tmp_path_factory):
    """One InfluxDB for the session. Take a database of your own with `new_database()`."""
    with Influx(tmp_path_factory.mktemp("influx")) as server:
        yield server


@pytest.fixture
def victoria(tmp_path):
    with VictoriaMetrics(tmp_path / "victoria") as server:
        yield server


@pytest.fixture
def open_books(tmp_path):
    """Opens a tests.support.books.Books, and closes it afterwards."""
    from tests.support.books import Books

    with contextlib.ExitStack() as stack:
        yield lambda name="books", **options: stack.enter_context(Books(tmp_path / name, **options))
