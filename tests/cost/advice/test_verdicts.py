"""What the advisor tells a fleet, and when it keeps quiet."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet_cost.advice.results import WorkloadAdvice
from fleet_cost.advice.verdicts import add_up
from tests.cost.advice.fleets import Served, advise, daily, option, why_not

H100, TPU, A100 = "H100-SXM", "TPU-v6e", "A100-SXM-80GB"


def canary_fleet(folder, *, bill=2_000_000, cost_per_token=0.35, devices=400, peak=0.8, **policy):
    """400 H100s would cost `bill` a month. A TPU does 0.8 of the work of one."""
    price = bill / 400 / 730
    served = [
        Served("chat", H100, devices, 1000, daily(peak), watts=500),
        Served("canary", TPU, 8, 800),
    ]
    return advise(folder, served, {H100: price, TPU: price * 0.8 * cost_per_token}, **policy)


def test_a_canary_at_35_percent_of_the_cost_turns_2m_into_700k(tmp_path):
    advice = canary_fleet(tmp_path)["chat"]
    move = advice.advised
    assert (advice.verdict, move.accelerator, move.evidence_kind) == ("migrate", TPU, "fleet")
    assert advice.monthly_cost == pytest.approx(2_000_000)
    assert move.monthly_cost == pytest.approx(700_000)
    assert move.saving_fraction == pytest.approx(0.65)
    assert move.monthly_saving_low < move.monthly_saving < move.monthly_saving_high
    assert move.right_sizing_saving == 0
    assert "$700,000 a month instead of $2,000,000, 65% less" in advice.summary


def test_2_1m_falling_to_700k_is_16_8m_a_year(tmp_path):
    fleet = canary_fleet(tmp_path, bill=2_100_000, cost_per_token=1 / 3)
    assert fleet["chat"].advised.monthly_cost == pytest.approx(700_000)
    assert add_up(list(fleet.values())).annual_saving == pytest.approx(16_800_000)
    assert "$16,800,000 a year" in fleet["chat"].summary


def test_the_migration_counts_engineering_overlap_fallback_and_the_way_back(tmp_path):
    move = canary_fleet(tmp_path)["chat"].advised
    week, month = 168 / 730, 720 / 730
    parts = (16_000, 700_000 * week, 200_000 * month, 0.15 * (16_000 + 2_000_000 * week))
    assert msgspec.structs.astuple(move.migration) == pytest.approx((*parts, sum(parts)))
    assert move.payback_months == pytest.approx(sum(parts) / 1_300_000)
    affordable = 2_000_000 - sum(parts) / 12
    assert move.break_even_price * 500 * 730 == pytest.approx(affordable)
    assert move.break_even_throughput_ratio == pytest.approx(0.8 * 700_000 / affordable, rel=1e-3)


def test_the_same_workload_at_low_volume_stays(tmp_path):
    served = [
        Served("chat", H100, 2, 1000, daily(0.8)),
        Served("canary", TPU, 8, 800),
    ]
    price = 2_000_000 / 400 / 730
    advice = advise(tmp_path, served, {H100: price, TPU: price * 0.8 * 0.35})["chat"]
    assert advice.verdict == "stay"
    assert advice.move is None


def test_the_same_workload_on_premises_stays(tmp_path):
    advice = canary_fleet(tmp_path, workloads=[{"name": "ch*", "on_premises": True}])["chat"]
    assert advice.verdict == "stay"
    assert not advice.options
    assert "on premises" in why_not(advice, TPU)
    assert "on premises" in why_not(advice, "a hosted API")


def test_the_same_workload_with_custom_kernels_and_a_dear_migration_stays(tmp_path):
    wishes = {"name": "chat", "custom_kernels": True, "migration_cost": 15_000_000}
    advice = canary_fleet(tmp_path, workloads=[wishes])["chat"]
    assert advice.verdict == "stay"
    assert "over 12 months to pay back" in advice.summary
    assert advice.against_leaving_gpus == ("custom kernels",)


def test_each_reason_against_leaving_gpus_adds_engineering(tmp_path):
    def engineering(**flags):
        return canary_fleet(tmp_path, workloads=[flags])["chat"].move.migration.engineering

    assert engineering(custom_kernels=True) == 3 * engineering()
    assert engineering(dynamic_shapes=True, sparsity=True, research=True) == 2 * engineering()


def test_an_under_used_workload_is_told_to_right_size_before_it_migrates(tmp_path):
    advice = canary_fleet(tmp_path, peak=0.2)["chat"]
    assert advice.verdict == "right-size"
    assert advice.advised.devices == pytest.approx(400 * 0.2 * 1.35, abs=2)
    assert advice.summary.index("Right-size") < advice.summary.index(TPU)
    move = advice.move
    assert move.right_sizing_saving == advice.advised.monthly_saving
    assert move.chip_saving == pytest.approx(0.65 * advice.advised.monthly_cost, rel=0.03)
    assert add_up([advice]).monthly_saving == advice.advised.monthly_saving


def test_a_chip_that_is_merely_less_loaded_is_not_called_dearer(tmp_path):
    served = [Served("quiet", H100, 64, 1000, daily(0.25)), Served("busy", A100, 64, 500)]
    fleet = advise(tmp_path, served, {H100: 4, A100: 2})
    assert fleet["quiet"].verdict == "right-size"
    assert [each.move for each in fleet.values()] == [None, None]


def test_a_quiet_workload_at_its_least_size_does_not_make_a_smaller_chip_cheaper(tmp_path):
    served = [Served("quiet", H100, 4, 1000, daily(0.1)), Served("busy", A100, 64, 500)]
    advice = advise(tmp_path, served, {H100: 4, A100: 2})["quiet"]
    assert advice.move is None
    assert (advice.verdict, advice.advised.kind) == ("right-size", "smaller")
    assert (advice.advised.label, round(advice.advised.monthly_saving)) == (f"4 x {A100}", 5840)


def test_utilization_that_runs_ahead_of_load_does_not_make_a_quiet_chip_dearer(tmp_path):
    served = [
        Served("quiet", H100, 64, 1000, daily(0.2), utilization=lambda load: load**0.6),
        Served("busy", A100, 64, 500, daily(0.9), utilization=lambda load: load**0.6),
    ]
    advice = advise(tmp_path, served, {H100: 4, A100: 2})["quiet"]
    assert option(advice, A100).throughput_ratio > 0.8  # the truth is 0.5
    assert advice.move is None


def test_latency_shows_the_capacity_that_pinned_utilization_hides(tmp_path):
    pinned = {"utilization": lambda load: 1.0, "tpot": lambda load: 0.02 / (1 - 0.8 * load)}
    served = [
        Served("quiet", H100, 64, 1000, daily(0.3), **pinned),
        Served("busy", A100, 64, 500, daily(0.95), **pinned),
    ]
    wishes = [{"tpot": "100ms"}]
    advice = advise(tmp_path, served, {H100: 4, A100: 2}, workloads=wishes)["quiet"]
    assert advice.move is None
    assert advice.verdict == "right-size"
    assert "latency's trend" in advice.advised.evidence


@pytest.mark.parametrize("utilization", [1.0, None])
def test_with_no_sign_of_the_limit_a_cheaper_looking_chip_gets_only_a_bake_off(
    tmp_path, utilization
):
    served = [
        Served("quiet", H100, 64, 1000, daily(0.1), utilization=lambda load: utilization),
        Served("busy", A100, 64, 500, daily(0.9), utilization=lambda load: utilization),
    ]
    advice = advise(tmp_path, served, {H100: 4, A100: 2})["quiet"]
    assert (advice.verdict, advice.move) == ("bake-off", None)
    assert "how near its limit" in advice.summary


def test_capacity_is_compared_at_the_latency_target_and_not_at_full_load(tmp_path):
    served = [
        Served("chat", H100, 64, 1000, tpot=lambda load: 0.02 / (1 - 0.5 * load)),
        Served("canary", TPU, 8, 1000, daily(0.95, 0.1), tpot=lambda x: 0.03 / (1 - 0.8 * x)),
    ]
    prices = {H100: 4, TPU: 2}

    def at(tpot):
        return advise(tmp_path, served, prices, workloads=[{"tpot": tpot}])["chat"]

    assert at("200ms").verdict == "migrate"
    strict = at("50ms")
    assert option(strict, TPU).throughput_ratio == pytest.approx(0.5, rel=0.03)
    assert strict.move is None
    assert "misses the latency target" in why_not(at("30ms"), TPU)


def test_a_canary_with_shorter_prompts_is_not_credited_for_them(tmp_path):
    # Both chips do equal work: 1000 x (1 + 8/4) and 2400 x (1 + 1/4).
    served = [
        Served("chat", H100, 64, 1000, request=(2000, 250)),
        Served("canary", TPU, 8, 2400, request=(250, 250)),
    ]
    advice = advise(tmp_path, served, {H100: 4, TPU: 3.2})["chat"]
    assert option(advice, TPU).throughput_ratio == pytest.approx(1, rel=0.01)
    assert advice.move is None


def test_a_badly_tuned_deployment_is_not_blamed_on_its_chip(tmp_path):
    served = [
        Served("slow", H100, 32, 400),
        Served("tuned", H100, 64, 1000),
        Served("canary", A100, 8, 500),
    ]
    assert advise(tmp_path, served, {H100: 4, A100: 2})["slow"].move is None


def test_a_model_that_the_catalogue_lacks_is_advised_from_the_fleet_alone(tmp_path):
    served = [
        Served("chat", H100, 16, 1000, model="acme/Lama-3.1-70B"),
        Served("canary", TPU, 8, 1000, model="Lama-3.1-70B"),
    ]
    advice = advise(tmp_path, served, {H100: 4, TPU: 2})["chat"]
    assert advice.verdict == "migrate"
    assert [each.accelerator for each in advice.options if each.kind == "move"] == [TPU]
    assert "did you mean Llama-3.1-70B" in advice.notes[0]


def test_other_models_and_training_are_no_evidence(tmp_path):
    served = [
        Served("chat", H100, 64, 1000),
        Served("small", TPU, 8, 9000, model="Llama-3.1-8B"),
        Served("tuning", A100, 8, 9000, purpose="training"),
    ]
    fleet = advise(tmp_path, served, {H100: 4, TPU: 2, A100: 2})
    assert all(each.evidence_kind != "fleet" for each in fleet["chat"].options)
    assert fleet["tuning"].verdict == "cannot-tell"


def test_a_model_that_does_not_fit_is_never_proposed(tmp_path):
    served = [Served("big", "H200", 64, 300, model="meta-llama/Llama-3.1-405B-Instruct")]
    nearly_free = dict.fromkeys(("L4", "L40S", H100, "Inferentia2"), 0.01)
    advice = advise(tmp_path, served, {"H200": 8, **nearly_free})["big"]
    for chip in nearly_free:
        assert "do not fit" in why_not(advice, chip)
    assert not {each.accelerator for each in advice.options} & nearly_free.keys()


def test_the_cache_of_long_requests_must_fit_too(tmp_path):
    def advice(request):
        served = [Served("docs", H100, 64, 100, model="Llama-2-13B", request=request)]
        relaxed = [{"ttft": "10m", "tpot": "10s"}]
        return advise(tmp_path, served, {H100: 4, "T4": 0.3}, workloads=relaxed)["docs"]

    assert option(advice((1000, 250)), "T4")
    assert "do not fit" in why_not(advice((100_000, 250)), "T4")


def test_every_other_chip_is_priced_or_has_a_reason(tmp_path):
    advice = advise(tmp_path, [Served("chat", H100, 64, 1000)], {H100: 4})["chat"]
    priced = {each.accelerator for each in advice.options}
    assert len(priced | {each.candidate for each in advice.rejected}) >= 30 + 4
    assert all(each.reason for each in advice.options if each.standing != "proven")
    assert "cannot compute in fp8" in why_not(advice, A100)
    assert "no price is known" in why_not(advice, "Trainium3")


def test_an_estimate_alone_yields_a_bake_off_however_cheap_the_chip(tmp_path):
    advice = advise(tmp_path, [Served("chat", H100, 64, 1000)], {H100: 8, TPU: 0.5})["chat"]
    assert (advice.verdict, advice.advised, advice.move) == ("bake-off", None, None)
    assert advice.trial.accelerator == TPU
    assert "--random-input-len 1000 --random-output-len 250" in advice.bake_off_command
    assert add_up([advice]).monthly_saving == 0


def test_a_request_that_was_not_counted_keeps_its_cached_input(tmp_path):
    chat = Served("chat", H100, 64, 1000, request=(1600, 400), cached=0.75, counts_requests=False)
    command = advise(tmp_path, [chat], {H100: 8, TPU: 0.5})["chat"].bake_off_command
    assert "--random-prefix-len 1200 --random-input-len 400 --random-output-len 400" in command


def test_published_results_carry_a_verdict_only_at_a_price_of_your_own(tmp_path):
    served = [Served("chat", H100, 64, 2000, model="Llama-3.3-70B-FP8", request=(1000, 1000))]
    relaxed = [{"tpot": "1s"}]
    quoted = advise(tmp_path, served, {H100: 20, "H200": 5}, workloads=relaxed)["chat"]
    assert (quoted.verdict, quoted.advised.evidence_kind) == ("migrate", "published")
    listed = advise(tmp_path, served, {H100: 8}, workloads=[*relaxed, {"providers": ["crusoe"]}])[
        "chat"
    ]
    assert option(listed, "H200").standing == "promising"
    assert option(listed, "H200").caveats == ("a list price against your contract price",)


def test_an_unpriced_chip_is_never_cheaper(tmp_path):
    """https://github.com/opencost/opencost/issues/2215"""
    served = [Served("chat", H100, 64, 1000), Served("canary", "Mystery X1", 8, 5000)]
    fleet = advise(tmp_path, served, {H100: 4})
    assert "no price is known" in why_not(fleet["chat"], "Mystery X1")
    assert (fleet["canary"].monthly_cost, fleet["canary"].verdict) == (None, "cannot-tell")


def test_dollar_list_prices_are_not_compared_with_euros(tmp_path):
    advice = advise(tmp_path, [Served("chat", H100, 64, 1000)], {H100: 40}, currency="EUR")["chat"]
    assert not advice.options
    assert advice.summary.endswith("no other chip has a price in EUR.")


def test_providers_limit_the_candidates_and_open_a_cheaper_seller(tmp_path):
    served = [Served("chat", H100, 64, 1000), Served("canary", TPU, 8, 1000)]
    wishes = [{"name": "chat", "providers": ["AWS", "crusoe"]}]
    advice = advise(tmp_path, served, {H100: 8, TPU: 1}, workloads=wishes)["chat"]
    assert "not to be had from aws or crusoe" in why_not(advice, TPU)
    assert advice.advised.kind == "provider"
    assert advice.advised.monthly_cost == pytest.approx(64 * 3.9 * 730)


def test_freed_prepaid_devices_are_capacity_and_not_cash(tmp_path):
    header = "accelerator,count,from,until,price\n"

    def committed(count):
        capacity = f"{header}{H100},{count},2026-01-01,2027-03-01,{2_000_000 / 400 / 730}\n"
        return canary_fleet(tmp_path, tables={"capacity": capacity})["chat"]

    whole = committed(400)
    assert whole.verdict == "stay"
    assert option(whole, TPU).freed_capacity == pytest.approx(2_000_000)
    assert option(whole, TPU).monthly_saving == pytest.approx(-700_000)
    assert "Once the term ends (2027-03-01)" in whole.summary
    part = option(committed(100), TPU)
    assert (part.freed_capacity, part.monthly_saving) == pytest.approx((500_000, 800_000))


def scaling(name, chip, most):
    """A deployment that keeps its devices 70% busy: all of them for six hours, else a quarter."""
    return Served(
        name, chip, lambda n: most if 40 <= n % 96 < 64 else most / 4, 1000, lambda n: 0.7
    )


def test_a_commitment_is_sized_to_the_steady_base(tmp_path):
    fleet = advise(tmp_path, [scaling("chat", H100, 160)], {H100: 2}, commitment_discount="40%")
    advice = fleet["chat"]
    assert advice.monthly_cost == pytest.approx(70 * 2 * 730)
    assert advice.verdict == "commit"
    assert advice.advised.devices == 40
    assert advice.advised.monthly_cost == pytest.approx((40 * 0.6 + 120 / 4) * 2 * 730)


def test_a_spiky_load_moves_its_base_and_keeps_gpus_for_the_spikes(tmp_path):
    served = [scaling("chat", H100, 320), Served("canary", TPU, 8, 1000)]
    advice = advise(tmp_path, served, {H100: 4, TPU: 1.6})["chat"]
    assert advice.advised.kind == "split"
    assert advice.advised.devices == 76
    assert advice.advised.monthly_cost < option(advice, TPU).monthly_cost


def test_a_workload_that_was_shrunk_is_priced_at_its_new_size(tmp_path):
    served = [
        Served("chat", H100, lambda n: 64 if n < 96 else 16, 1000, lambda n: 0.2 + 0.6 * (n >= 96))
    ]
    advice = advise(tmp_path, served, {H100: 2}, periods=192)["chat"]
    assert (advice.devices, advice.verdict) == (16, "stay")


def test_less_than_a_day_gives_up_no_devices(tmp_path):
    advice = advise(tmp_path, [Served("chat", H100, 64, 1000, daily(0.2))], {H100: 2}, periods=24)
    assert "a day of traffic" in why_not(advice["chat"], "right-sizing")


@pytest.mark.parametrize(("days", "warned"), [(2, True), (7, False)])
def test_less_than_a_week_is_said_beside_a_smaller_size(tmp_path, days, warned):
    served = [Served("chat", H100, 64, 1000, daily(0.2))]
    advice = advise(tmp_path, served, {H100: 2}, periods=96 * days)["chat"]
    assert (advice.verdict, "may lack its weekly peak" in advice.summary) == ("right-size", warned)


def test_a_hosted_api_wins_at_low_volume_but_only_at_this_models_price(tmp_path):
    def advice(model, cached=0):
        served = [Served("chat", H100, 2, 1000, lambda n: 0.01, cached=cached)]
        table = f"model,input_per_million,output_per_million\n{model},1,2\n"
        return advise(tmp_path, served, {H100: 4}, tables={"api_prices": table})["chat"]

    named = advice("Llama-3.1-70B")
    assert (named.verdict, named.advised.kind) == ("migrate", "api")
    assert named.advised.monthly_cost == pytest.approx(20 * 730 * 3600 * (4 * 1 + 2) / 1e6)
    assert advice("*").advised is None
    whole, more = (advice("Llama-3.1-70B", cached).advised for cached in (1, 1.5))
    assert more.monthly_saving_high == pytest.approx(whole.monthly_saving_high)


def test_power_and_carbon_follow_each_sites_grid(tmp_path):
    served = [
        Served("chat", H100, 400, 1000, watts=500, site="coal"),
        Served("canary", TPU, 8, 800, watts=200, site="wind"),
    ]
    sites = "site,pue,carbon_g_per_kwh\ncoal,1.5,800\nwind,1.1,50\n"
    move = advise(tmp_path, served, {H100: 4, TPU: 1}, tables={"sites": sites})["chat"].move
    assert move.power_change_watts == pytest.approx(500 * 200 - 400 * 500)
    assert move.carbon_change_kg == pytest.approx(730 * (100 * 1.1 * 0.05 - 200 * 1.5 * 0.8))
    assert advise(tmp_path, served, {H100: 4, TPU: 1})["chat"].move.carbon_change_kg is None


@settings(max_examples=25)
@given(
    devices=st.integers(1, 300),
    peak=st.floats(0.01, 1),
    capacity=st.floats(50, 5000),
    price=st.floats(0.1, 10),
)
def test_a_move_is_advised_only_if_its_low_end_pays_for_the_migration(
    tmp_path_factory, devices, peak, capacity, price
):
    served = [Served("chat", H100, devices, 1000, daily(peak)), Served("canary", TPU, 8, capacity)]
    advice = advise(tmp_path_factory.mktemp("fleet"), served, {H100: 4, TPU: price})["chat"]
    for each in advice.options:
        assert each.monthly_saving_low <= each.monthly_saving <= each.monthly_saving_high
        assert each.monthly_cost + each.monthly_saving == pytest.approx(advice.monthly_cost)
        assert each.right_sizing_saving + each.chip_saving == pytest.approx(each.monthly_saving)
    assert option(advice, TPU).devices * capacity >= 0.99 * devices * 1000 * peak
    if move := advice.move:
        assert 12 * move.chip_saving_low > move.migration.total
    encoded = msgspec.json.encode(advice)
    assert msgspec.json.decode(encoded, type=WorkloadAdvice) == advice


def test_a_measured_saving_that_is_not_advised_is_named_with_its_size(tmp_path):
    served = [Served("chat", H100, 8, 1000), Served("canary", TPU, 8, 1000)]
    small = advise(tmp_path, served, {H100: 2, TPU: 1.2})
    (said,) = small["chat"].held_back
    assert "would save $4,672 a month" in said  # 8 x $0.80 x 730
    assert "advisor.min_saving_across_vendors" in said
    assert not small["canary"].held_back
    lowered = advise(tmp_path, served, {H100: 2, TPU: 1.2}, min_saving_across_vendors=0)["chat"]
    assert (lowered.verdict, lowered.held_back) == ("migrate", ())

    capacity = f"accelerator,count,from,until,price\n{H100},8,2026-01-01,2027-03-01,2\n"
    prepaid = advise(tmp_path, served, {H100: 2, TPU: 1.2}, tables={"capacity": capacity})["chat"]
    assert "$4,672 a month once the term of the prepaid devices ends" in prepaid.held_back[0]


def test_a_missing_price_is_named_on_both_sides(tmp_path):
    served = [Served("chat", H100, 64, 1000), Served("canary", "Mystery X1", 8, 5000)]
    fleet = advise(tmp_path, served, {H100: 4})
    assert "Mystery X1 runs this model too, but no price" in fleet["chat"].held_back[0]
    assert fleet["canary"].held_back == (fleet["canary"].summary,)
    assert fleet["canary"].summary.startswith("Cannot tell: Mystery X1 has no price")


def test_an_estimate_at_the_end_of_its_range_is_explained(tmp_path):
    served = [Served("chat", H100, 8, 1000), Served("canary", TPU, 8, 880)]
    wishes = [{"name": "canary", "chips_per_replica": 4}]
    advice = advise(tmp_path, served, {H100: 8, TPU: 2}, workloads=wishes)["chat"]
    assert advice.advised.devices == 12
    assert "at least 62% less (up to 75%)" in advice.summary
    assert any("whole replicas" in note for note in advice.advised.notes)


def test_spot_is_named_with_its_catch_and_never_advised(tmp_path):
    wishes = [{"providers": ["gcp"]}]
    advice = advise(tmp_path, [Served("chat", H100, 64, 1000)], {H100: 4}, workloads=wishes)["chat"]
    assert "gcp lists it at 43% off, but such devices can be taken away" in why_not(advice, "spot")
