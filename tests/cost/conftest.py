import pytest

from fleet_cost.tables import load_tables


@pytest.fixture
def load(tmp_path):
    """Read tables from their texts."""

    def load(currency="USD", **texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.csv").write_text(text)
        return load_tables(currency=currency, **{name: tmp_path / f"{name}.csv" for name in texts})

    return load
