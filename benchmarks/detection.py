"""Whole-process time and test mAP of `train` on boxes, beside four epochs of torchvision's Faster R-CNN.

python -m benchmarks.detection VOC_FOLDER --seeds 3

Other flags go to `train`. The folder needs train.txt and test.txt in ImageSets/Main.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.contest import PEER_PYTHON, ours, timed_command


def line(name: str, mean_ap: float, mean_ap50: float, seconds: float, memory: float) -> str:
    return f"{name}: mAP {mean_ap:.3f}, mAP at 0.5 {mean_ap50:.3f}, in {seconds:.0f} s, {memory:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--seeds", type=int, default=1, help="runs of keras-resnet; the peer runs once")
    parser.add_argument("--keep", type=lambda text: Path(text).resolve(), help="a new folder in which to keep the runs")
    arguments, flags = parser.parse_known_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.seeds):
            out = Path(arguments.keep or scratch, str(seed))
            result, seconds, memory = ours("train", arguments.data, "--out", out, "--seed", seed, *flags)
            results.append((result["test_map"], result["test"]["map50"], seconds, memory))
            print(line(f"keras-resnet, seed {seed}", *results[-1]), flush=True)
    mean_ap, mean_ap50, seconds, memory = map(statistics.mean, zip(*results, strict=True))
    print(line("keras-resnet, mean", mean_ap, mean_ap50, seconds, memory), flush=True)
    output, peer_seconds, memory = timed_command([PEER_PYTHON, "-m", "benchmarks.peer_detector", arguments.data])
    peer = json.loads(output)
    print(line("Faster R-CNN, four epochs", peer["map"], peer["map50"], peer_seconds, memory))
    print(f"We took {seconds / peer_seconds:.2f} of that time, and our mAP differs by {mean_ap - peer['map']:+.3f}")


if __name__ == "__main__":
    main()
