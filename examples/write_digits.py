"""Write the held-out digits as PNG files, a folder per class: python examples/write_digits.py FOLDER"""

import sys
from collections import Counter
from pathlib import Path

from PIL import Image

from keras_resnet.data.sources import open_data

if __name__ == "__main__":
    test, written = open_data("digits").splits["test"], Counter[int]()
    for index, (label,) in enumerate(test.labels):
        folder = Path(sys.argv[1], str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(test.image(index)[..., 0]).save(folder / f"{written[label]}.png")
        written[label] += 1
