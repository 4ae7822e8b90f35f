"""Run every benchmark, or those named: python -m benchmarks [NAME...]."""

import subprocess
import sys
import time
from pathlib import Path

# A benchmark is a module here that can be run. The others are their parts.
NAMES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if '__name__ == "__main__"' in path.read_text()
    and path.stem not in ("advisor_fit", "advisor_peer")
)

failed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    began = time.monotonic()
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
    print(f"== {name} took {time.monotonic() - began:.0f} s", flush=True)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
