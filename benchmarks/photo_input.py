"""Peak memory of `train` against the number of photos, and the rate at which photos become batches.

python -m benchmarks.photo_input PHOTOS --counts 2000 20000 [flags of train]
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.contest import Contestant, ours


def input_rates(folder: Path, cache: Path) -> str:
    """Per second of processor time, so per core."""
    from keras_resnet.config.settings import TrainSettings
    from keras_resnet.data.cache import decode_once
    from keras_resnet.data.loader import Loader
    from keras_resnet.data.parallel import ahead
    from keras_resnet.data.sources import open_data
    from keras_resnet.training.dataset import prepare_data
    from keras_resnet.training.plan import make_job, starting_weights

    settings, data = TrainSettings(weights="none"), open_data(folder)
    weights, start = starting_weights(settings, data), time.process_time()
    data = prepare_data(data, weights, settings, cache)
    decoding = sum(map(len, data.splits.values())) / (time.process_time() - start)
    job = make_job(weights, data, settings)
    batches = Loader(data.splits["train"], job.task.targets, job.plan)
    start = time.process_time()
    cropping = sum(len(batch.inputs) for batch in ahead(batches.at, range(200))) / (time.process_time() - start)
    # With images of a few pixels, all that is left of the work is Python's own, which threads can't share.
    tiny = job.plan.preprocessing.replace(height=4, width=4)
    split = decode_once(open_data(folder), tiny, cache).splits["train"]
    batches = Loader(split, job.task.targets, job.plan.replace(model=job.plan.model.replace(preprocessing=tiny)))
    start = time.perf_counter()
    serial = sum(len(batches.at(step).inputs) for step in range(200)) / (time.perf_counter() - start)
    return (
        f"Per core and second: {decoding:.0f} photos decoded and cached, {cropping:.0f} cropped into batches. "
        + f"The serial part allows {serial:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photos", type=lambda text: Path(text).resolve(), help="a folder of class folders of JPEGs")
    parser.add_argument("--counts", type=int, nargs="*", default=[2000, 20_000])
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, Contestant() as contestant:
        print(contestant.call(input_rates, arguments.photos, Path(scratch)), flush=True)
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as scratch:
            for number, file in zip(range(count), itertools.cycle(sorted(arguments.photos.glob("*/*.jpg")))):
                copy = Path(scratch, "photos", file.parent.name, f"{number}.jpg")
                copy.parent.mkdir(parents=True, exist_ok=True)
                # A turn of its own keeps each from being a copy of another.
                Image.open(file).rotate(7 * number % 359).save(copy)
            _, seconds, memory = ours("train", Path(scratch, "photos"), "--out", Path(scratch, "run"), *flags)
        print(f"{count} photos: peak {memory:.2f} GB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
