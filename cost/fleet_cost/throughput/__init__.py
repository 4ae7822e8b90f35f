"""Estimates of one chip's throughput against another's, while each user gets the same speed.

    job = physics.Job(shape, precision, input_tokens, output_tokens, cached=0.6)
    here = published.Setup(job, chip, tpot=0.05, ttft=2.0, sizes=(1, 2, 4, 8))

| To get | Call |
|---|---|
| The best replica and batch, or None if the target cannot be met | `curves.operating_point(here)` |
| How near a chip comes to a target that it misses | `curves.fastest(here)` |
| Throughput against each user's speed | `curves.curve(here)` |
| The ratio, its 80% range and evidence, or TooSlowError | `estimate.estimate_ratio(here, there)` |
| A chip's dated prices by provider and plan | `Accelerator.price_spread()` |
"""
