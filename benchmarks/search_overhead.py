"""A search's time against one `train` of the same kind, its memory from trial to trial, and the pause between trials.

python -m benchmarks.search_overhead [--data digits] [--epochs 1] [flags of tune]

Without flags of `tune`, the search has eight trials: the default network with four shortcuts and two versions.
The pause runs from one trial's result to the next trial's split.json, which is written before its network is built.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.contest import ROOT, ours
from keras_resnet.runs import SPLIT_FILE

EIGHT_TRIALS = ["--depths", "20", "--shortcuts", "A,B,C,D", "--versions", "v1,v2"]


def gigabytes(search: psutil.Process) -> float:
    """A forked process shares pages with its parent. Where the system can tell, they count once."""
    memories = [each.memory_full_info() for each in (search, *search.children(recursive=True))]
    return sum(getattr(each, "pss", each.rss) for each in memories) / 1e9


def watch(flags: list[str], out: Path) -> tuple[float, list[float], list[float]]:
    """The search's seconds, each trial's peak memory, and the pauses."""
    start, command = time.perf_counter(), [sys.executable, "-m", "keras_resnet", "tune", *flags, "--out", out]
    search = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=ROOT)
    peaks: dict[int, float] = {}
    while search.poll() is None:
        begun = len(list(out.glob(f"trials/*/{SPLIT_FILE}")))
        if begun > len(list(out.glob("outcomes/[!.]*.json"))):
            with contextlib.suppress(psutil.Error):
                peaks[begun] = max(peaks.get(begun, 0), gigabytes(search))
        time.sleep(0.25)
    seconds = time.perf_counter() - start
    if search.returncode:
        sys.exit(f"{command} failed")
    starts, ends = (
        sorted(path.stat().st_mtime for path in out.glob(pattern))
        for pattern in (f"trials/*/{SPLIT_FILE}", "outcomes/*.json")
    )
    return seconds, list(peaks.values()), [after - before for before, after in zip(ends, starts[1:], strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", default="digits")
    parser.add_argument("--epochs", default="1")
    arguments, space = parser.parse_known_args()
    shared = [arguments.data, "--epochs", arguments.epochs]
    with tempfile.TemporaryDirectory() as folder:
        _, one, _ = ours("train", *shared, "--out", Path(folder, "run"))
        seconds, peaks, pauses = watch([*shared, *(space or EIGHT_TRIALS)], Path(folder, "search"))
    print(f"One train: {one:.1f} s. {len(pauses) + 1} trials: {seconds:.1f} s, or {seconds / one:.2f} times as long")
    print(f"Peak memory of all the search's processes in each trial, in GB: {' '.join(f'{gb:.2f}' for gb in peaks)}")
    print(f"Median pause between trials: {statistics.median(pauses):.2f} s")


if __name__ == "__main__":
    main()
