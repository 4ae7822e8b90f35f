"""The 30-day reports of `report_speed`, on 62 days of 100,000 simulated devices."""

from benchmarks import report_speed

if __name__ == "__main__":
    report_speed.main(devices=100_000, days=62, runs=1)
