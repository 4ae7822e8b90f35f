"""python -m tests.soak [--seed N] [--faults N]"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.soak.faults import plan
from tests.soak.run import soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=soak.__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--pace", type=float, default=0.7, help="mean seconds between faults")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are ended
    folder = Path(tempfile.mkdtemp(prefix="fleetctl-soak-"))
    print(f"Logs and state are in {folder}, which is kept if the soak fails.", file=sys.stderr)

    def say(text):
        print(f"{time.strftime('%H:%M:%S', time.gmtime())} {text}\n", end="", file=sys.stderr)

    began = time.monotonic()
    faults = plan(options.seed, options.faults, options.pace)
    outcome = soak(folder, faults, say)
    kinds = dict(Counter(fault.action.__name__ for fault in faults))
    print(f"seed {options.seed}, {len(faults)} faults in {time.monotonic() - began:.0f} s: {kinds}")
    print(outcome)
    print("PASSED" if outcome.passed else "FAILED")
    if outcome.passed:
        shutil.rmtree(folder)
    return not outcome.passed


if __name__ == "__main__":
    sys.exit(main())
