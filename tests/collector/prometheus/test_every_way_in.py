"""One simulated fleet gives one report, whether agents, Prometheus or a file told of it."""

import csv
from collections import defaultdict
from itertools import groupby

import numpy
from pytest import approx

from fleet_core import topics
from fleet_core.messages import encode
from fleet_core.units import HOUR, format_time
from fleetctl.simulator.layout import build_fleet
from fleetctl.simulator.sampling import samples

INTERVAL, LENGTH = 300, 26 * HOUR


def by_agents(case, history, books):
    for end_ms, due in groupby(history, key=lambda pair: pair[1].end_ms):
        books.now = end_ms / 1000
        books.send(*((topics.topic(origin, topics.SAMPLES), encode(s)) for origin, s in due))
    books.pipeline.finish()


def by_prometheus(case, history):
    series, totals = defaultdict(list), defaultdict(int)

    def add(name, labels, time_ms, value):
        if value is not None:
            series[name, tuple(labels.items())].append((time_ms / 1000 - case.start, value))

    for origin, sample in history:
        (workload,) = sample.workloads
        host = {"node": origin.host, "site": origin.site, "rack": sample.rack, "team": sample.team}
        host |= {"namespace": "ml", "pod": f"{origin.host}-0", "app": workload.name}
        for device in sample.devices:
            used, size = device.memory_used_bytes, device.memory_total_bytes
            percent = round(device.utilization * 100, 6)
            if "TPU" in device.name:
                labels = {"make": "cloud-tpu", "accelerator_id": f"{origin.host}-{device.index}"}
                labels["model"] = device.name
                readings = {"duty_cycle": percent, "memory_used": used, "memory_total": size}
            else:
                labels = {"UUID": device.id, "gpu": device.index, "modelName": device.name}
                readings = {"GPU_UTIL": percent, "POWER_USAGE": device.energy_joules / INTERVAL}
                readings |= {"FB_USED": used / 2**20, "FB_FREE": (size - used) / 2**20}
                readings = {f"DCGM_FI_DEV_{name}": value for name, value in readings.items()}
            for name, value in readings.items():
                add(name, host | labels, sample.start_ms, value)
        engine = host | {"instance": f"{origin.host}:8000", "model_name": workload.model}
        for name, amount in (
            ("vllm:generation_tokens_total", workload.output_tokens),
            ("vllm:prompt_tokens_total", workload.input_tokens),
            ("vllm:request_success_total", workload.requests),
        ):
            if amount is not None:
                if (origin, name) not in totals:
                    add(name, engine, sample.start_ms, 0)
                totals[origin, name] += amount
                add(name, engine, sample.end_ms, totals[origin, name])
    case.has([(name, dict(ls), *numpy.array(pairs).T) for (name, ls), pairs in series.items()])
    case.imports("--map", "workload=app", until=LENGTH)


def by_file(case, history):
    with (case.folder / "rows.csv").open("w") as file:
        file.write(
            "time,host,site,rack,team,workload,model,device,accelerator,utilization_pct,"
            "power_watts,memory_used_mib,memory_total_mib,input_tokens,output_tokens,requests\n"
        )
        for origin, sample in history:
            (w,) = sample.workloads
            place = (origin.host, origin.site, sample.rack, sample.team, w.name, w.model)
            for d in sample.devices:
                counts = (w.input_tokens, w.output_tokens, w.requests)
                csv.writer(file).writerow((
                    format_time(sample.start_ms / 1000), *place, d.index, d.name,
                    round(d.utilization * 100, 6), d.energy_joules and d.energy_joules / INTERVAL,
                    d.memory_used_bytes / 2**20, d.memory_total_bytes / 2**20,
                    *(n and n * (d.index == 0) for n in counts),
                ))  # fmt: skip
    case.run("import", case.folder / "rows.csv")


def test_agents_prometheus_and_a_file_give_the_same_cost_tokens_and_findings(
    case, new_case, open_books
):
    fleet = build_fleet()
    history = list(samples(fleet, case.start, case.start + LENGTH, INTERVAL))
    for _, sample in history:
        sample.meters = ()  # no exporter gives wall power
        for each in sample.workloads:  # and only agents bring latency, which advice is held to
            each.ttft_seconds = each.itl_seconds = each.tpot_seconds = None
    racks = "rack,budget_watts\n" + "".join(
        f"{r.name},{r.budget_watts}\n" for r in fleet.racks if r.name
    )
    agents, file = (new_case(case.server, name, case.start) for name in ("agents", "file"))
    for each in (case, file):
        (each.folder / "racks.csv").write_text(racks)
        each.config.write_text('state_dir = "state"\nracks = "racks.csv"\n')
    by_agents(agents, history, open_books("agents", now=case.start, racks=racks))
    by_prometheus(case, history)
    by_file(file, history)

    figures = (
        "cost",
        "busy_cost",
        "idle_cost",
        "unobserved_cost",
        "energy_kwh",
        "peak_memory_fraction",
    )
    live, *others = (
        each.report("--by", "team,workload,accelerator", until=LENGTH)
        for each in (agents, case, file)
    )
    found = {(finding["kind"], finding["subject"]) for finding in live["findings"]}
    assert {kind for kind, _ in found} >= {"low_utilization", "rack_power", "cheaper_accelerator"}
    moves = [each for each in live["findings"] if each["kind"] == "cheaper_accelerator"]
    assert all("latency" in each["summary"].lower() for each in moves)
    for other in others:
        assert {(finding["kind"], finding["subject"]) for finding in other["findings"]} == found
        for ours, theirs in zip(
            *(sorted(r["rows"], key=lambda row: row["workload"]) for r in (other, live)),
            strict=True,
        ):
            for key in ("team", "workload", "accelerator", "input_tokens", "output_tokens"):
                assert ours[key] == theirs[key]
            assert [ours[key] for key in figures] == approx([theirs[key] for key in figures])
