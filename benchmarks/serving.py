"""ResNet-50 inference on the CPU: our exports beside keras.applications, PyTorch and ONNX Runtime.

python -m benchmarks.serving PHOTOS [--saved-models]
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contest import Contestant, take_turns

OURS = "SavedModel, serve_pixels"
NO_ONEDNN = "keras.applications, no oneDNN"


def write_exports(photos: Path, folder: Path, saved_models_only: bool) -> None:
    import keras

    import keras_resnet as kr

    keras.applications.ResNet50(weights=None).export(folder / "applications", verbose=False)
    # The same network as keras.applications' (v1), with batch norm that keeps its activations in range.
    model, names = kr.ResNet50(), sorted(path.name for path in photos.iterdir() if path.is_dir())
    (sample,) = keras.utils.image_dataset_from_directory(photos, None, batch_size=2, image_size=(224, 224)).take(1)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0
    model(sample, training=True)
    model.get_layer("logits").bias.assign(10 * np.eye(1000)[0])
    names += [str(number) for number in range(len(names), 1000)]
    kr.export(model, folder / "ours", class_names=names)
    few = {"x_train": np.asarray(sample).clip(0, 255), "y_train": names[:2]}
    kr.export(model, folder / "ours", class_names=names, precision="bfloat16", data=few)
    if saved_models_only:
        return
    for int8 in False, True:
        kr.export(model, folder / "onnx", class_names=names, format="onnx", int8=int8, data=few)
    kr.export(model, folder / "litert", class_names=names, format="litert", int8=True, data=few)


def through_session(folder: Path, signature: str, inputs: Any) -> Callable[[], Any]:
    from keras_resnet.serving.session import ServedModel

    model = ServedModel(folder)
    (name,) = model.signatures[signature].inputs
    return lambda: model(signature, **{name: inputs})


def through_runtime(folder: Path, pixels: np.ndarray) -> Callable[[], Any]:
    import keras_resnet as kr

    network = kr.load(folder).runtime.network(len(pixels))
    return lambda: network(list(pixels))


def through_pytorch(batch: int) -> Callable[[], Any]:
    from benchmarks import peers

    return peers.inference(batch)


def decoding_alone(files: list[bytes]) -> Callable[[], Any]:
    import tensorflow as tf

    one = tf.function(
        lambda file: tf.image.resize(tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE"), (224, 224))
    )
    tensors = [tf.constant(file) for file in files]
    return lambda: [one(tensor) for tensor in tensors]


def onednn_is_slow_on_one_image() -> bool:
    """Then a model with variables convolves each single image twice, and its fair setting is oneDNN off."""
    from keras_resnet.runtime.hardware import single_images_are_slow

    return single_images_are_slow()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=lambda text: Path(text).resolve(), help="a folder of class folders of JPEGs")
    parser.add_argument("--saved-models", action="store_true", help="leave out PyTorch, ONNX and LiteRT")
    arguments = parser.parse_args()
    photos = arguments.photos
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, running = Path(scratch), {}
        with Contestant() as writer:
            writer.call(write_exports, photos, folder, arguments.saved_models)
        for batch in 1, 16:
            pixels = np.random.default_rng(0).integers(0, 256, (batch, 224, 224, 3), np.uint8)
            files = [path.read_bytes() for path in sorted(photos.glob("*/*.jpg"))[:batch]]
            entries = {
                OURS: (through_session, folder / "ours/1", "serve_pixels", pixels),
                "SavedModel, bfloat16": (through_session, folder / "ours/2", "serve_pixels", pixels),
                "SavedModel, serving_default": (through_session, folder / "ours/1", "serving_default", files),
                "decoding and resizing alone": (decoding_alone, files),
                "keras.applications": (through_session, folder / "applications", "serving_default", pixels.astype("f")),
                "PyTorch, channels last": (through_pytorch, batch),
                "ONNX Runtime, float32": (through_runtime, folder / "onnx/onnx-1", pixels),
                "ONNX Runtime, int8": (through_runtime, folder / "onnx/onnx-2", pixels),
                "LiteRT, int8": (through_runtime, folder / "litert", pixels),
            }
            if arguments.saved_models:
                entries = {name: each for name, each in entries.items() if each[0] in (through_session, decoding_alone)}
            for name, (make, *_) in entries.items():
                running[name] = running.get(name) or stack.enter_context(Contestant(peer=make is through_pytorch))
            running[NO_ONEDNN] = running.get(NO_ONEDNN) or stack.enter_context(Contestant(onednn=False))
            entries[NO_ONEDNN] = entries["keras.applications"]
            if batch == 1 and running[OURS].call(onednn_is_slow_on_one_image):
                del entries["keras.applications"]
            for name, (make, *options) in entries.items():
                running[name].prepare(make, *options)
            seconds = take_turns({name: running[name] for name in entries}, 5, 0.5)
            print(f"\nBatch {batch}")
            for name, each in seconds.items():
                print(
                    f"{name:30} {1000 * each / batch:6.1f} ms/image  x{each / seconds[OURS]:.2f} of our time",
                    flush=True,
                )


if __name__ == "__main__":
    main()
