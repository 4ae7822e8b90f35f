import csv

import pytest

from fleet_core.errors import InputError
from fleet_cost.catalogue import load_catalogue
from fleet_cost.terms import PowerModel
from tests.support.processes import shared

SHIPPED = load_catalogue()


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("nvidia h100 80gb hbm3", "H100-SXM"),
        ("h100_sxm", "H100-SXM"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("TPU v6e", "TPU-v6e"),
        ("TPU7x chip", "TPU-v7x"),
        ("TPU v2", "TPU-v2"),
        ("TPU v3", "TPU-v3"),
        ("AMD Instinct MI300X", "MI300X"),
        ("AMD Instinct MI355 OAM", "MI355X"),
        ("AMD Instinct MI350X VF", "MI350X"),
        ("AMD Instinct MI210", "MI210"),
        ("TPU-v7", "TPU-v7x"),
        ("NVIDIA H200 NVL", "H200-NVL"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA L40", "L40"),
        ("NVIDIA H20", "H20"),
        ("Tesla V100-SXM2-16GB", "V100-SXM-16GB"),
        ("NVIDIA A100 80 GB SXM4", "A100-SXM-80GB"),
        ("H100 PCIe 80GB", "H100-PCIe"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("nvidia-tesla-t4", "T4"),
        ("nvidia-tesla-a100", "A100-SXM-40GB"),
        ("nvidia-h100-80gb", "H100-SXM"),
        ("nvidia-h200-141gb", "H200"),
    ],
)
def test_a_drivers_name_finds_its_chip(name, chip):
    assert SHIPPED.find(name).name == chip


@pytest.mark.parametrize(
    "name",
    [
        "H100",
        "NVIDIA A100",
        "V100",
        "NVIDIA A10M",
        "NVIDIA A10-4Q",
        "RTX 4090 Laptop GPU",
        "NVIDIA",
        "",
    ],
)
def test_a_similar_name_is_another_card(name):
    assert SHIPPED.find(name) is None


def test_an_unknown_name_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="H100-SXM or H100-PCIe or H100-NVL"):
        SHIPPED.get("h100")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("K100", ""), ("H2", ""), ("A10M", ""), ("H200 SMX", "H200"), ("Trainum2", "Trainium2")],
)
def test_a_hint_is_never_another_chip(name, hint):
    assert SHIPPED.hint(name).removeprefix("; did you mean ").split(" ")[0].rstrip("?") == hint


def test_no_two_chips_share_a_name():
    for chip in SHIPPED:
        assert all(SHIPPED.find(name) is chip for name in (chip.name, *chip.aliases))


def test_every_figure_cites_a_listed_source():
    for chip in SHIPPED:
        cited = {*chip.sources, *(offer.source for offer in chip.offers)}
        cited |= {source for each in chip.ranges for source in each.sources}
        cited |= {chip.power_source} if chip.power_model else set()
        assert chip.sources
        assert chip.as_of
        assert cited <= SHIPPED.sources.keys()


def test_the_list_price_is_the_median_of_the_providers():
    h100 = SHIPPED.get("H100-SXM")
    assert h100.list_price() == pytest.approx((6.88 + 11.0612) / 2)
    assert h100.list_price("Crusoe") == 3.9
    assert SHIPPED.get("L4").list_price("aws") == pytest.approx((0.8048 + 1.6688) / 2)
    assert SHIPPED.get("TPU-v6e").list_price("aws") == 2.7
    assert SHIPPED.get("Gaudi3").list_price() is None


def test_power_is_modelled_only_from_a_cited_figure():
    models = {chip.name: chip.power_model for chip in SHIPPED if chip.power_model}
    assert models == {
        "TPU-v3": PowerModel(123, 262),
        "TPU-v4": PowerModel(90, 192),
        "TPU-v6e": PowerModel(120, 300),
    }


def test_disagreement_is_kept_as_a_range():
    ranges = {each.figure: (each.low, each.high) for each in SHIPPED.get("TPU-v6e").ranges}
    assert ranges == {"watts": (120, 300), "usd_per_chip_hour": (0.39, 2.7)}


def test_it_agrees_with_the_compiled_figures():
    for row in csv.DictReader(shared("cost/accelerators.csv").read_text().splitlines()):
        chip = SHIPPED.get(row["name"])
        row["tdp_watts"] = row["tdp_w"]
        for figure in ("memory_gb", "bandwidth_gb_s", "bf16_tflops", "fp8_tflops", "tdp_watts"):
            assert getattr(chip, figure) == (float(row[figure]) if row[figure] else None)
        assert all(SHIPPED.find(name) is chip for name in row["nvml_names"].split(";") if name)


def own(tmp_path, text):
    (tmp_path / "catalogue.csv").write_text(text)
    return load_catalogue(tmp_path / "catalogue.csv")


def test_a_user_extends_and_overrides_it(tmp_path):
    catalogue = own(
        tmp_path,
        "name,aliases,memory_gb,idle_watts,busy_watts,list_price\n"
        "tpu v5e,,,40,120,\n"
        "H100-SXM,,,,,$2.10\n"
        "GH200-small,NVIDIA GH200 120GB|gh-s,96,,,1.5\n",
    )
    v5e = catalogue.get("TPU-v5e")
    assert (v5e.power_model, v5e.memory_gb) == (PowerModel(40, 120), 16)
    assert v5e.power_source == "catalogue.csv line 2"
    assert catalogue.get("NVIDIA H100 80GB HBM3").list_price("aws") == 2.1
    assert catalogue.get("NVIDIA GH200 120GB").name == "GH200-small"
    assert catalogue.get("NVIDIA GH200 480GB").name == "GH200-96GB"
    assert load_catalogue().get("TPU-v5e").power_model is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("X,,40,\n", "line 2: a power model needs both"),
        ("TPU-v6e,,400,\n", "idle_watts is above busy_watts"),
        ("L4,,,\nNVIDIA L4,,,\n", "line 3: 'L4' is also on line 2"),
        ("X,L4,,\n", "name of another accelerator"),
    ],
)
def test_a_bad_override_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        own(tmp_path, "name,aliases,idle_watts,busy_watts\n" + rows)
