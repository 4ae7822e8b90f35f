"""Ask AIConfigurator for output tokens/s per chip. It runs in AIConfigurator's own environment.

Each line of stdin is a question as JSON, and each line of stdout its answer, or null.
"""

import contextlib
import json
import sys

from aiconfigurator.cli.api import cli_estimate

BATCHES = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)


def rates(chips, concurrency, mixture, options):
    """Yield rates on the way to the largest batch that fits. A mixture runs by experts."""
    experts = {"attention_dp_size": chips, "moe_tp_size": 1, "moe_ep_size": chips}
    options |= experts if mixture else {"tp_size": chips}
    batches = [concurrency] if concurrency else BATCHES
    while batches:
        middle = len(batches) // 2
        try:
            result = cli_estimate(batch_size=batches[middle], **options)
        except Exception as error:  # it has no one type for what does not fit or is not covered
            print(options, batches[middle], error, file=sys.stderr)
            result = None
        if result and (concurrency or not result.kv_cache_warning):
            yield result.tokens_per_second_per_gpu
            batches = batches[middle + 1 :]
        else:
            batches = batches[:middle]


for line in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr):
        best = max(rates(**json.loads(line)), default=None)
    print(json.dumps(best), flush=True)
