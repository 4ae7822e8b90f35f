"""Files as people have them, through `fleetctl import` and `fleetctl report`."""

import csv
import shlex
from datetime import datetime
from itertools import pairwise

import pytest
from pytest import approx

from tests.collector.importing.books import Books
from tests.support.processes import fleetctl, fleetctl_json, shared

GIVEN = ("--host", "a", "--accelerator", "H100-SXM")
T0, T1 = 1_773_446_400, 1_773_450_000


@pytest.fixture
def site(tmp_path):
    class Site:
        config = ("--config", tmp_path / "collector.toml")
        file = tmp_path / "rows.csv"

        def configure(self, prices="accelerator,price,per\n*,2,device-hour\n", more=""):
            (tmp_path / "prices.csv").write_text(prices)
            self.config[1].write_text(f'state_dir = "state"\nprices = "prices.csv"\n{more}')

        def take(self, content, *options, status=0):
            self.file.write_bytes(content if isinstance(content, bytes) else content.encode())
            return fleetctl("import", self.file, *self.config, *options, status=status).stderr

        def report(self, *options):
            return fleetctl_json("report", *self.config, "--since", "2025-01-01", *options)

        def figures(self):
            """Return device-hours, busy hours and kWh, at the price of $2."""
            total = self.report()["total"]
            assert total["cost"] == approx(2 * total["device_hours"])
            return total["device_hours"], total["busy_cost"] / 2, total["energy_kwh"]

    site = Site()
    site.configure()
    return site


def seconds(cell):
    return (
        float(cell)
        if cell.isdigit()
        else datetime.fromisoformat(cell.replace("/", "-") + "Z").timestamp()
    )


NO_HEADER = (
    "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,"
    "temperature.gpu,power.draw"
)


@pytest.mark.parametrize(
    ("name", "options", "step", "busy_at", "watts_at"),
    [
        ("v100s.csv", (), 1, 3, None),
        ("epoch_seconds.csv", ("--accelerator", "RTX-4090"), 60, 3, None),
        ("no_header.csv", ("--accelerator", "RTX-A4500", "--fields", NO_HEADER), 5, 1, 6),
    ],
)
def test_a_real_log_adds_up(site, name, options, step, busy_at, watts_at):
    path = shared(f"traces/nvidia_smi/{name}")
    rows = [row for row in csv.reader(path.read_text().splitlines()) if row[0][0].isdigit()]
    spans = [after - before for before, after in pairwise(seconds(row[0]) for row in rows)] + [step]

    def integral(place):
        return sum(
            float(row[place].split()[0]) * span for row, span in zip(rows, spans, strict=True)
        )

    site.take(path.read_bytes(), "--host", "a", *options)
    hours, busy, kwh = site.figures()
    assert (hours, busy) == approx((sum(spans) / 3600, integral(busy_at) / 100 / 3600))
    assert kwh == (watts_at and approx(integral(watts_at) / 3.6e6))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("timestamp,gpu,gfx_activity,umc_activity,socket_power", "0,{},20,{}"),
        ("timestamp,gpu_index,gpu_name,gpu_util_percent,power_w", "0,L4,{},{}"),
        ("timestamp,gpu_utilization[%],Power [W],memory_used(MB)", "{},{},100"),
        (
            "Time,Hostname,gpu,UUID,device,modelName,DCGM_FI_DEV_GPU_UTIL,DCGM_FI_DEV_POWER_USAGE",
            "a,0,GPU-1,nvidia0,Tesla T4,{},{}",
        ),
    ],
)
def test_tools_own_headings_are_known(tmp_path, header, cells):
    books = Books(tmp_path)
    rows = f"\n{T0},{cells.format(80, 600)}\n{T1},{cells.format(40, 400)}\n"
    books.take(header + rows, host="a", accelerator="H100-SXM")
    total = books.total()
    books.ledger.close()
    assert (total["hours"], total["busy_s"], total["measured_j"]) == approx((2, 4320, 3.6e6))


def offered(message):
    """Return the first --column option that a message suggests."""
    return "--column", shlex.split(
        message.partition("--column ")[2].replace("',", "' ").replace(";", " ")
    )[0]


def test_a_refusal_shows_the_mapping_to_pass(site):
    content = f"time_logged,card,load\n{T0},0,80\n{T1},0,40\n"
    first = offered(site.take(content, *GIVEN, status=2))
    assert first[1] == "time_logged=time"
    site.take(
        content, *GIVEN, *first, "--column", "load=utilization_pct", "--column", "card=device"
    )
    assert site.figures()[:2] == approx((2, 1.2))


def test_a_wide_export_is_read_once_its_numbers_are_named(site):
    content = f'"Time","GPU 0","GPU 1"\n{T0}000,80%,\n{T1}000,40%,10%\n'
    option = offered(site.take(content, *GIVEN, status=2))
    assert option[1] == "GPU {device}=utilization_pct"
    site.take(content, *GIVEN, *option)
    assert site.figures()[:2] == approx((4, 1.3))


def test_a_file_in_another_encoding_and_order_of_dates_needs_them_stated(site):
    times = ("05-06-2026 23:00:00", "05-07-2026 00:00:00", "05-07-2026 01:00:00")
    content = ("time,device,site\n" + "".join(f"{t},0,Łódź\n" for t in times)).encode("cp1250")
    said = site.take(content, *GIVEN, status=2)
    assert "line 2 is not UTF-8" in said
    assert "--encoding" in said
    options = (*GIVEN, "--encoding", "cp1250")
    assert "--date-order" in site.take(content, *options, status=2)
    options += ("--date-order", "mdy")
    site.take(content, *options)
    rows = site.report("--by", "site,day")["rows"]
    assert sorted((row["site"], row["day"], row["cost"]) for row in rows) == [
        ("Łódź", "2026-05-06", 2),
        ("Łódź", "2026-05-07", 4),
    ]
    tried = fleetctl_json("rules", "backtest", site.file, *site.config, *options)
    assert tried["grain_seconds"] == 3600


def test_labels_divide_a_shared_device(site, tmp_path):
    (tmp_path / "hosts.csv").write_text("host,team,label_project\na,platform,shared\n")
    site.configure(more='hosts = "hosts.csv"')
    site.take(
        "time,device,workload_team,Label Cost Centre,workload_label_project\n"
        f"{T0},0,search,41,atlas\n{T0},0,,,\n",
        *(*GIVEN, "--interval", "1h", "--label", "cost-centre=7"),
    )
    keys = ("team", "cost_centre", "project")
    rows = site.report("--by", ",".join(keys))["rows"]
    assert {tuple(map(row.get, keys)): row["cost"] for row in rows} == {
        ("search", "41", "atlas"): 1,
        ("platform", "7", "shared"): 1,
    }


def costs(site, *names):
    rows = "".join(f"{T0},h{number},0,{name}\n" for number, name in enumerate(names))
    said = site.take("time,host,device,accelerator\n" + rows, "--interval", "1h")
    assert "matches no known device" not in said
    found = {row["host"]: row["cost"] for row in site.report("--by", "host")["rows"]}
    return [found[f"h{number}"] for number in range(len(names))]


def test_a_familys_price_is_its_variants_and_no_other_chips(site):
    prices = {
        "H100": 3,
        "H100-PCIe": 2,
        "A10": 0.75,
        "L40": 1,
        "V100": 0.55,
        "V100 32GB": 0.6,
        "*": 9,
    }
    site.configure(
        "accelerator,price,per\n" + "".join(f"{n},{p},device-hour\n" for n, p in prices.items())
    )
    expected = {
        "NVIDIA H100 80GB HBM3": 3,
        "NVIDIA H100": 3,
        "NVIDIA H100 PCIe": 2,
        "NVIDIA A10": 0.75,
        "NVIDIA L40": 1,
        "Tesla V100-SXM2-16GB": 0.55,
        "Tesla V100-SXM3-32GB": 0.6,
        **dict.fromkeys(("NVIDIA A10G", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S", "V100S"), 9),
    }
    assert costs(site, *expected) == approx(list(expected.values()))


def test_a_clouds_price_list_is_read_through_a_mapping(site, tmp_path):
    site.configure(
        more='encoding = "utf-16"\n[[files]]\npath = "prices.csv"\n'
        'columns = { Card = "accelerator", Cards = "chips", "USD/h" = "price" }'
    )
    listed = (
        "Machine,Card,Cards,USD/h\nbig,H100,8.0,24\nsmall,H100,1,3\ncpu,,,0.2\npart,A10,0.5,1\n"
    )
    (tmp_path / "prices.csv").write_text(listed, "utf-16")
    assert costs(site, "NVIDIA H100 NVL", "NVIDIA A10") == approx([3, 2])
