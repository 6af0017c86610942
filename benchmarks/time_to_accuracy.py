"""Whole-process time and test accuracy of `train`, beside five epochs in PyTorch.

python -m benchmarks.time_to_accuracy cifar CIFAR10.npz --depth 20 --epochs 3
python -m benchmarks.time_to_accuracy photos FOLDER --seeds 3

Other flags go to `train`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.contest import PEER_PYTHON, ours, timed_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("kind", choices=("cifar", "photos"))
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--keep", type=lambda text: Path(text).resolve(), help="a new folder in which to keep the runs")
    parser.add_argument(
        "--peer-precisions", nargs="+", choices=("float32", "mixed"), default=["float32"], help="mixed is bfloat16"
    )
    arguments, flags = parser.parse_known_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.seeds):
            out = Path(arguments.keep or scratch, str(seed))
            result, seconds, memory = ours("train", arguments.data, "--out", out, "--seed", seed, *flags)
            results.append((result["test_top1"], seconds))
            print(
                f"keras-resnet, seed {seed}: {result['test_top1']:.2%} in {seconds:.0f} s "
                f"({result['train_seconds']:.0f} s in the training loop), {memory:.2f} GB",
                flush=True,
            )
    accuracy, seconds = map(statistics.mean, zip(*results, strict=True))
    print(f"keras-resnet, mean: {accuracy:.2%} in {seconds:.0f} s")
    for precision in arguments.peer_precisions:
        command = [PEER_PYTHON, "-m", "benchmarks.peers", arguments.kind, arguments.data, precision]
        output, peer_seconds, memory = timed_command(command)
        print(
            f"PyTorch, five epochs, {precision}: {float(output):.2%} in {peer_seconds:.0f} s, {memory:.2f} GB; "
            f"we took {seconds / peer_seconds:.2f} of that time",
            flush=True,
        )


if __name__ == "__main__":
    main()
