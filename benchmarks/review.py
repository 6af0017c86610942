"""Plant wrong labels in copies of sets of photos, and count those that `review` puts first.

python benchmarks/review.py flowers/ coffee/ fruit/ --out planted
"""

import argparse
import random
import shutil
from pathlib import Path

import keras_resnet as kr


def plant(source: Path, copy: Path, count: int, seed: int) -> set[str]:
    """Copy the training photos, `count` of them into another class's folder. Give the names of those."""
    generator, photos = random.Random(seed), sorted((source / "train").glob("*/*"))
    classes, wrong = sorted({photo.parent.name for photo in photos}), set(generator.sample(photos, count))
    planted = set()
    for number, photo in enumerate(photos):
        label, name = photo.parent.name, f"{number}{photo.suffix}"
        if photo in wrong:
            label = generator.choice([other for other in classes if other != label])
            planted.add(name)
        (copy / label).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo, copy / label / name)
    return planted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, help="folders with train/CLASS/PHOTO")
    parser.add_argument("--out", type=Path, required=True, help="for the copies and their runs")
    parser.add_argument("--config", help="settings for `train`")
    parser.add_argument("--planted", type=int, default=20)
    parser.add_argument("--first", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for source in arguments.sets:
        folder = arguments.out / f"{source.name}-{arguments.seed}"
        planted = plant(source, folder / "photos", arguments.planted, arguments.seed)
        suspects = kr.review(kr.train(folder / "photos", folder / "run", config=arguments.config))["suspects"]
        found = sum(Path(each["file"]).name in planted for each in suspects[: arguments.first])
        print(f"{source.name}: {found} of {len(planted)} among the first {arguments.first} of {len(suspects)} suspects")


if __name__ == "__main__":
    main()
