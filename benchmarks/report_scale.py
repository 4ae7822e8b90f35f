"""Three of `report_speed`'s 30-day reports, on 62 days of 100,000 simulated devices."""

from benchmarks import report_speed

if __name__ == "__main__":
    only = "UTC days by workload|10:45 by host|India by day$"
    report_speed.main(devices=100_000, days=62, runs=1, only=only)
