"""Check an export against its run on real photos, then send it 10,000 good and bad files from eight threads.

python -m benchmarks.export_soak RUN VERSION PHOTOS
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import keras_resnet as kr
from keras_resnet.serving.session import ServedModel
from tests.image_forms import bad_forms, good_forms

REQUESTS, PER_REQUEST, REPORTS = 2500, 4, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "run", "version", "photos":
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    served, photos = ServedModel(arguments.version), sorted(arguments.photos.rglob("*.jpg"))
    good = [path.read_bytes() for path in photos]
    good += [content for form, (content, _) in good_forms().items() if "tiff" not in form]
    expected = np.concatenate([served(image_bytes=[content])["probabilities"] for content in good])
    trained, exported = kr.load(arguments.run).predict(photos), expected[: len(photos)]
    gaps, same = np.abs(trained - exported).max(1), trained.argmax(1) == exported.argmax(1)
    print(
        f"Same class, within 0.02: {(same & (gaps <= 0.02)).mean():.1%} of {len(photos)}; widest gap {gaps.max():.4f}"
    )

    bad = list(bad_forms().values()) * (len(good) // len(bad_forms()))
    files, expected = np.array(good + bad, object), np.pad(expected, [(0, len(bad)), (0, 0)])

    def wrong_rows(seed: int) -> int:
        chosen = np.random.default_rng(seed).integers(len(files), size=PER_REQUEST)
        prediction = served(image_bytes=files[chosen])
        off = np.abs(prediction["probabilities"] - expected[chosen]).max(1) > 1e-3
        return int((off | (prediction["ok"] != (chosen < len(good)))).sum())

    with ThreadPoolExecutor(8) as pool:
        for seeds in np.split(np.arange(REQUESTS), REPORTS):
            wrong, memory = sum(pool.map(wrong_rows, seeds)), psutil.Process().memory_info().rss / 1e9
            print(f"{(seeds[-1] + 1) * PER_REQUEST} images: {wrong} more wrong rows, {memory:.3f} GB", flush=True)


if __name__ == "__main__":
    main()
