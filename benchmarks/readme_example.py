"""The README's Python example, as written, beside a run of the command on the same photos and network.

keras-resnet train PHOTOS --depth 50 --out RUN
python -m benchmarks.readme_example RUN
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import keras_resnet as kr
from keras_resnet.runs import Run


def main(folder: str) -> None:
    run, readme = Run.open(folder), (Path(__file__).parent.parent / "README.md").read_text()
    photos, names = Path(run.record.data.source), {}
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        Path("photos").symlink_to(photos)
        exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], names)
        data = names["data"]
        own = names["model"].predict(data.test, verbose=0).argmax(1)
        labels = np.concatenate([batch for _, batch in data.test])
        print(
            f"Test accuracy: example {np.mean(own == labels):.1%}, command {run.metrics['test_top1']:.1%}", flush=True
        )
        served = kr.load("saved_models/photos").predict([photos / name for name in data.files["test"]]).argmax(1)
        print(f"The export agrees on {np.sum(served == own)} of {len(own)} test photos")


if __name__ == "__main__":
    main(sys.argv[1])
