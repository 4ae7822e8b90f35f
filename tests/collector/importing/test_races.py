"""An import and a reprice, as processes, while a real collector books the same host."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from paho.mqtt.publish import multiple
from pytest import approx

from fleet_collector.influx.writer import InfluxWriter
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from tests.collector.importing.books import COLUMNS, START, minutes
from tests.support.books import HOUR, ONE_DOLLAR, Host, gpu, influx_toml, price_list, serving
from tests.support.processes import FLEETCTL, Process, fleetctl, fleetctl_json, wait_for


def test_every_hour_counts_once_at_the_new_price(tmp_path, mosquitto, influx):
    database, config = influx.new_database(), tmp_path / "collector.toml"
    config.write_text(
        f'state_dir = "state"\nlisten = "off"\nprices = "prices.csv"\n'
        f'mqtt.url = "{mosquitto.url}"\n{influx_toml(influx.url, database)}'
    )
    (tmp_path / "prices.csv").write_text(ONE_DOLLAR)
    # The file has hours 0 to 6 and the agent hours 3 to 9, of two devices at 20 tokens a minute.
    first = (int(time.time()) // HOUR - 10) * HOUR
    minute = (first - START) // 60
    rows = minutes(minute, minute + 360, devices=(0, 1), output_tokens=10)
    (tmp_path / "rows.csv").write_text("\n".join([COLUMNS, *rows]))
    host = Host("a", start=first + 3 * HOUR)
    devices, work = [gpu(n, owner=0) for n in range(2)], [serving(output_tokens=20)]

    def publish(count):
        samples = [(*host.sample(60, devices, work), 1) for _ in range(count)]
        multiple(samples, hostname="127.0.0.1", port=mosquitto.port)

    def booked():
        with Ledger.read(tmp_path / "state") as ledger:
            return ledger.counters().get("samples")

    with Process([*FLEETCTL, "collector", "run", "-c", config], tmp_path / "log") as daemon:
        wait_for(lambda: "broker connected" in daemon.output(), "the collector")
        publish(60)
        wait_for(lambda: booked() == 60, "an hour at the old price")
        (tmp_path / "prices.csv").write_text(price_list("H100-SXM,6,host-hour"))
        with ThreadPoolExecutor() as pool:
            writers = [
                pool.submit(fleetctl, "import", tmp_path / "rows.csv", "-c", config),
                pool.submit(fleetctl, "reprice", "--since", "1d", "-c", config),
            ]
            while host.seq < 360 and not all(writer.done() for writer in writers):
                publish(1)
                time.sleep(0.02)
        assert all(writer.result() for writer in writers)
        if host.seq < 360:
            publish(360 - host.seq)
        wait_for(lambda: booked() == 360, "every sample")
    assert "level=error" not in daemon.output()

    total = fleetctl_json("report", "-c", config)["total"]
    assert [total[key] for key in ("device_hours", "cost")] == approx([18, 54])
    assert total["output_tokens"] == 9 * 60 * 20
    with Ledger.open(tmp_path / "state") as ledger:
        assert asyncio.run(InfluxWriter(ledger, load_collector_settings(config).influxdb).drain())
    (sums,) = influx.query(database, "SELECT sum(cost) AS cost, sum(output_tokens) AS n FROM cost")
    assert (sums["cost"], sums["n"]) == approx((54, 10_800))
