"""Memory from trial to trial, and the pause between trials, in a real search.

python -m benchmarks.search_overhead DATA --out DIR [flags of tune]

The pause runs from one trial's last checkpoint to the next trial's first, less that first epoch's steps.
"""

import contextlib
import csv
import itertools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil


def main() -> None:
    search = psutil.Popen([sys.executable, "-m", "keras_resnet", "tune", *sys.argv[1:]], stderr=subprocess.DEVNULL)
    trials = Path(sys.argv[sys.argv.index("--out") + 1], "trials")
    peaks: dict[str, float] = {}
    saved: dict[Path, list[float]] = {}
    while search.poll() is None:
        with contextlib.suppress(psutil.Error, IndexError, OSError):
            for path in trials.glob("*/checkpoints/training.safetensors"):
                saved.setdefault(path.parents[1], [path.stat().st_mtime] * 2)[1] = path.stat().st_mtime
            child = search.children()[0]
            if (work := child.cmdline()[-1]).endswith("_100"):
                peaks[work] = max(peaks.get(work, 0), (search.memory_info().rss + child.memory_info().rss) / 1e9)
        time.sleep(0.1)
    pauses, order = [], sorted(saved, key=saved.__getitem__)
    for before, after in itertools.pairwise(order):
        seconds = [float(row["seconds"]) for row in csv.DictReader((after / "history.csv").read_text().splitlines())]
        pauses.append(saved[after][0] - saved[before][1] - (seconds[-1] - seconds[-2]))
    print(f"Peak memory of the search and its trial, in GB: {' '.join(f'{peak:.2f}' for peak in peaks.values())}")
    print(f"Median pause between trials: {statistics.median(pauses):.1f} s")


if __name__ == "__main__":
    main()
