"""Time the search for copies and for groups at two sizes, on varied images and on images that all look alike.

python -m benchmarks.copies CIFAR10.npz
"""

import argparse
import io
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from keras_resnet.data.copies import SIGNATURE, connected, picture_ids, read_with_signature, signature_of
from keras_resnet.data.dataset import Dataset, Split
from keras_resnet.data.groups import group_links
from keras_resnet.data.splitting import with_groups

COUNTS, PLANTED = (5000, 50_000), 200


def turned(image: Image.Image) -> Image.Image:
    return ImageEnhance.Brightness(ImageOps.mirror(image).rotate(8, Image.Resampling.BILINEAR)).enhance(1.15)


def resaved(image: Image.Image) -> np.ndarray:
    image.save(content := io.BytesIO(), "JPEG", quality=80)
    return read_with_signature(content.getvalue())[1]


def group_ids(signatures: np.ndarray) -> np.ndarray:
    names = [str(row) for row in range(len(signatures))]
    split = replace(Split.whole(names, np.arange(len(names)) % 10, names, names), store_signatures=signatures)
    data = with_groups(Dataset("", tuple("0123456789"), {"train": split}, np.array([[32, 32]])))
    return connected(len(split), *group_links(data.splits["train"].groups).T)


def measure(title: str, find: Callable[[np.ndarray], np.ndarray], signatures: np.ndarray, planted: np.ndarray) -> None:
    seconds = []
    for count in COUNTS:
        start, processor = time.perf_counter(), time.process_time()
        ids = find(np.concatenate([signatures[:count], planted]))
        seconds.append(time.process_time() - processor)
        found, merged = (ids[:PLANTED] == ids[count:]).sum(), count - len(set(ids[:count]))
        print(
            f"{title}, {count}: {time.perf_counter() - start:.2f} s, {seconds[-1]:.2f} s of processor time, "
            f"{found} of {PLANTED} planted images found, {merged} others merged",
            flush=True,
        )
    n_log_n = [count * math.log(count) for count in COUNTS]
    print(f"  {seconds[1] / seconds[0]:.1f} times as long; n log n allows {n_log_n[1] / n_log_n[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    varied = np.load(parser.parse_args().cifar)["x_train"]
    for kind, images in ("varied", varied), ("one scene, faintly changed", varied[0] // 8 * 7 + varied // 8):
        enlarged = [Image.fromarray(image.repeat(4, 0).repeat(4, 1)) for image in images[:PLANTED]]
        signatures = np.array([signature_of(image) for image in images], SIGNATURE)
        measure(f"Copies, {kind}", picture_ids, signatures, np.array(list(map(resaved, enlarged)), SIGNATURE))
        versions = np.array([resaved(turned(image)) for image in enlarged], SIGNATURE)
        measure(f"Groups, {kind}", group_ids, signatures, versions)


if __name__ == "__main__":
    main()
