"""How many test photos each set's default run calls unfamiliar: of its own set, and of the others.

python -m benchmarks.unfamiliar RUN RUN...
"""

import sys
from pathlib import Path

import numpy as np

import keras_resnet as kr
from keras_resnet.inference.predictions import image_files
from keras_resnet.runs import Run


def main(folders: list[str]) -> None:
    runs = [Run.open(folder) for folder in folders]
    sets = [Path(run.record.data.source) for run in runs]
    files = [image_files([each / "test"]) for each in sets]
    for run, own in zip(runs, sets, strict=True):
        answers = kr.load(run).results([file for each in files for file in each], 1)
        flags = np.split([answer.line["unfamiliar"] for answer in answers], np.cumsum(list(map(len, files)))[:-1])
        rates = (f"{each.name} {flagged.mean():.1%}" for each, flagged in zip(sets, flags, strict=True))
        print(f"Trained on {own.name}: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
