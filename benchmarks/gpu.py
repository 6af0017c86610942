"""Everything that needs a GPU, in under eight minutes. Without one, it runs small and shows only that it works.

python -m benchmarks.gpu [--table gpu.md] [--cifar CIFAR10.npz] [--parts NAME ...] [flags of the CIFAR-10 run]

Each part has a process group and a time limit of its own, and adds its rows to the table as it gets them.
"""

import argparse
import contextlib
import csv
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.contest import ours, timed_command
from benchmarks.train_step import compare
from keras_resnet.runtime.hardware import find_gpus

CIFAR_FLAGS = ["--depth", "14", "--width", "4", "--epochs", "20"]
Rows = Iterator[tuple[str, str]]


class Setup(NamedTuple):
    gpu: bool
    scratch: Path
    table: Path
    cifar: Path | None
    cifar_flags: list[str]

    @property
    def batch(self) -> int:
        """Of ResNet-50."""
        return 256 if self.gpu else 4


def tests(setup: Setup) -> Rows:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/training/test_train.py", "-k", "_a_gpu_"]
    yield "GPU tests", timed_command(command)[0].splitlines()[-1]


def steps(depth: int, setup: Setup) -> Rows:
    batch = 128 if depth == 20 and setup.gpu else setup.batch
    rates = compare(depth, batch, "best", rounds=3)
    first = next(iter(rates.values()))
    (setup.scratch / f"step{depth}").write_text(str(first))
    for name, rate in rates.items():
        yield f"ResNet-{depth} step, batch {batch}: {name}", f"{rate:,.0f} images/s; ours x{first / rate:.2f}"


def photo_run(setup: Setup) -> Rows:
    """ResNet-50 from JPEG files with the paper's crops. The first epoch compiles, so it is left out of the rate."""
    per_epoch = (48 if setup.gpu else 4) * setup.batch

    def write(number: int) -> None:
        split = "train" if number < per_epoch else "val"
        path = setup.scratch / f"photos/{split}/{number % 2}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        colours = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(colours).resize((400, 300)).save(path)

    # ImageNet has one validation photo for 25 training photos.
    list(ThreadPoolExecutor().map(write, range(per_epoch + max(4, per_epoch // 25))))
    flags = ["--depth", 50, "--weights", "none", "--recipe", "paper", "--learning-rate", 0.001, "--epochs", 4]
    run = setup.scratch / "photo-run"
    _, seconds, _ = ours("train", setup.scratch / "photos", "--out", run, "--batch-size", setup.batch, *flags)
    first, *_, last = csv.DictReader((run / "history.csv").read_text().splitlines())
    rate = setup.batch * (int(last["step"]) - int(first["step"])) / (float(last["seconds"]) - float(first["seconds"]))
    yield "ResNet-50 on photos, with validation", f"{rate:,.0f} images/s; {seconds:.0f} s in all"
    if (bare := setup.scratch / "step50").exists():
        yield "That rate against the bare step", f"{rate / float(bare.read_text()):.0%}"


def search(setup: Setup) -> Rows:
    from sklearn.datasets import load_digits

    digits, data = load_digits(), setup.scratch / "digits.npz"
    np.savez(data, x_train=(15 * digits.images).astype(np.uint8), y_train=digits.target)
    flags = ["--depths", 8, "--shortcuts", "A,B", "--epochs", 2]
    result, seconds, _ = ours("tune", data, "--out", setup.scratch / "search", *flags)
    yield "A search of two trials", f"{', '.join(row['status'] for row in result['trials'])}; {seconds:.0f} s"


def cifar(setup: Setup) -> Rows:
    if setup.cifar:
        flags = setup.cifar_flags or (CIFAR_FLAGS if setup.gpu else ["--epochs", "1", "--train-images", "1000"])
        result, seconds, _ = ours("train", setup.cifar, "--out", setup.scratch / "cifar", *flags)
        loop = f"{result['train_seconds']:.0f} s of them training and compiling"
        yield f"CIFAR-10, `{' '.join(flags)}`", f"{result['test_top1']:.2%} in {seconds:.0f} s, {loop}"


# Each with its limit in seconds. They add up to less than eight minutes.
PARTS: dict[str, tuple[Callable[[Setup], Rows], int]] = {
    "tests": (tests, 50),
    "resnet50": (partial(steps, 50), 115),
    "resnet20": (partial(steps, 20), 80),
    "photos": (photo_run, 90),
    "search": (search, 70),
    "cifar": (cifar, 70),
}


def add_row(table: Path, what: str, result: str) -> None:
    with table.open("a") as file:
        for stream in file, sys.stdout:
            print(f"| {what} | {result} |", file=stream, flush=True)


def run_part(name: str, setup: Setup) -> None:
    os.setsid()
    for row in PARTS[name][0](setup):
        add_row(setup.table, *row)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--table", type=Path, default=Path("gpu.md"))
    parser.add_argument("--cifar", type=lambda text: Path(text).resolve())
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments, flags = parser.parse_known_args()
    gpus, start, failed = find_gpus(), time.monotonic(), False
    device = gpus[0].name if gpus else "No GPU: small sizes on the CPU"
    arguments.table.write_text(f"| {device}, {os.environ.get('KERAS_BACKEND', 'tensorflow')} | Result |\n|---|---|\n")
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(bool(gpus), Path(scratch), arguments.table, arguments.cifar, flags)
        for name in arguments.parts:
            part = multiprocessing.get_context("spawn").Process(target=run_part, args=(name, setup))
            part.start()
            try:
                part.join(PARTS[name][1])
                status = part.exitcode
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(part.pid, signal.SIGKILL)
            if status != 0:
                failed = True
                add_row(setup.table, name, "failed" if status else f"stopped after {PARTS[name][1]} s")
    add_row(arguments.table, "All parts", f"{time.monotonic() - start:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
