import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from keras_resnet.cli import main

ROOT = Path(__file__).parent.parent
TINY = {"stages": (1, 1), "width": 0.25}
TINY_FLAGS = ["--stages", "1,1", "--width", "0.25"]
COLOURS = {"=red & <b>": (200, 40, 40), "blå": (40, 40, 200), "green": (40, 200, 40)}


def picture(width=48, height=36, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def write_photos(folder, per_class, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            size = tuple(rng.integers(60, 120, 2).tolist())
            image = Image.blend(picture(*size, seed=rng.integers(2**31)), Image.new("RGB", size, colour), 0.6)
            image.save(folder / name / f"{number}.jpg")
    return folder


def stripes(count=96, seed=0):
    """8x8 images whose class is the direction of their stripes."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    pattern = np.tile([[0], [150]], (4, 8))
    images = np.where(labels[:, None, None], pattern, pattern.T) + rng.integers(0, 100, (count, 8, 8))
    return images.astype(np.uint8)[..., None], labels


def stripes_file(path, count=96):
    (x, y), (x_test, y_test) = stripes(count), stripes(20, seed=1)
    np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    return path


def classify(classes):
    from keras_resnet.tasks.classify import Classify

    return Classify([str(number) for number in range(classes)] if isinstance(classes, int) else classes)


def model_of(weights):
    from keras_resnet.tasks import task_of

    return task_of(weights.record).model_with(weights)


def logits_of(model):
    import keras

    return keras.Model(model.input, model.get_layer("logits").output)


def first_labels(split):
    return np.array([row[0] for row in split.labels])


def randomise(model, seed=0):
    """Give batch norm real statistics, so that a test can't pass by their being neutral."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if len(weight.shape) == 1:
            positive = weight.name in ("gamma", "moving_variance")
            weight.assign(rng.uniform(0.5, 1.5, weight.shape) if positive else rng.normal(0, 0.2, weight.shape))
    return model


def start(*arguments, module="keras_resnet", prefix=(), **environment):
    command = [*prefix, sys.executable, *(["-m", module] if module else []), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, **environment}, **pipes)


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    assert "Traceback" not in errors, errors
    return output, errors


def command(*arguments):
    return main(list(map(str, arguments)))


def python(code, *arguments, **environment):
    return finish(start("-c", code, *arguments, module=None, **environment))[0]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def saved_step(run_folder):
    import safetensors

    path = Path(run_folder) / "checkpoints" / "training.safetensors"
    if not path.exists():
        return 0
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["progress"])["step"]


def weights_of(run_folder):
    from keras_resnet.runs import Run

    return np.concatenate([weight.ravel() for weight in Run.open(run_folder).load_model().get_weights()])
