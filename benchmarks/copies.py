"""Time the search for copies at two sizes, on varied images and on images that all look alike.

python -m benchmarks.copies CIFAR10.npz
"""

import argparse
import io
import math
import time
from pathlib import Path

import numpy as np
from PIL import Image

from keras_resnet.data.copies import SIGNATURE, picture_ids, read_signed, signature_of

COUNTS, PLANTED = (5000, 50_000), 200


def resaved(image: np.ndarray) -> np.ndarray:
    Image.fromarray(image).save(content := io.BytesIO(), "JPEG", quality=80)
    return read_signed(content.getvalue())[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    varied = np.load(parser.parse_args().cifar)["x_train"]
    for kind, images in ("varied", varied), ("one scene, faintly changed", varied[0] // 8 * 7 + varied // 8):
        enlarged = [image.repeat(4, 0).repeat(4, 1) for image in images[:PLANTED]]
        copies = np.array([resaved(image) for image in enlarged], SIGNATURE)
        signatures, seconds = np.array([signature_of(image) for image in images], SIGNATURE), []
        for count in COUNTS:
            start = time.perf_counter()
            ids = picture_ids(np.concatenate([signatures[:count], copies]))
            seconds.append(time.perf_counter() - start)
            found, merged = (ids[:PLANTED] == ids[count:]).sum(), count - len(set(ids[:count]))
            print(f"{kind}, {count}: {seconds[-1]:.2f} s, {found} of {PLANTED} planted copies, {merged} others merged")
        n_log_n = [count * math.log(count) for count in COUNTS]
        print(f"  {seconds[1] / seconds[0]:.1f} times as long; n log n allows {n_log_n[1] / n_log_n[0]:.1f}")


if __name__ == "__main__":
    main()
