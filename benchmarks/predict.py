"""The whole `predict` command on many photos and on one, beside that of another checkout.

python -m benchmarks.predict CHECKOUT PHOTOS [--model MODEL] [--count 2000] [--rounds 1]
"""

import argparse
import itertools
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.contest import ROOT, timed_command

OTHER = "the other checkout"


def predict(checkout: Path, *arguments: object) -> tuple[list[list[int]], float]:
    """Each image's best class, and the command's seconds."""
    command = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-m", "keras_resnet", "predict", *arguments]
    output, seconds, _ = timed_command([*command, "--json"])
    return [json.loads(line)["indices"][:1] for line in output.splitlines()], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve(), help="the code to compare with")
    parser.add_argument("photos", type=Path, help="a folder with JPEGs, which are copied until there are enough")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    entries = {OTHER: (arguments.checkout,), "float32": (ROOT,), "bfloat16": (ROOT, "--precision", "bfloat16")}
    with tempfile.TemporaryDirectory() as scratch:
        photos = itertools.cycle(sorted(arguments.photos.rglob("*.jpg")))
        files = [shutil.copy(next(photos), Path(scratch) / f"{number}.jpg") for number in range(arguments.count)]
        for title, path in ("One photo", files[0]), (f"{len(files)} photos", scratch):
            labels, times = {}, {name: [] for name in entries}
            for _, (name, (checkout, *flags)) in itertools.product(range(arguments.rounds), entries.items()):
                labels[name], seconds = predict(checkout, arguments.model, path, *flags)
                times[name].append(seconds)
            print(f"\n{title}")
            for name in entries:
                seconds = statistics.median(times[name])
                same = statistics.mean(a == b for a, b in zip(labels[name], labels[OTHER], strict=True))
                speed = statistics.median(times[OTHER]) / seconds
                print(f"{name:20} {seconds:6.1f} s  x{speed:.2f} as fast  same class on {same:.1%}", flush=True)


if __name__ == "__main__":
    main()
