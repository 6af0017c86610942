"""Run a Keras model: as it is or folded, in float32 or bfloat16, on one view of an image or on several."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_resnet.config.model import ModelInterface
from keras_resnet.config.stored import Precision
from keras_resnet.data.views import ten_crops, whole_view
from keras_resnet.errors import UserError
from keras_resnet.inference.familiarity import Familiarity
from keras_resnet.inference.runtimes import CPU_BATCH, FEATURES, NO_DENSE_LAYER, OUTPUT, Network, Runtime
from keras_resnet.models.backbone import Stages
from keras_resnet.models.introspection import last_dense, networks_in
from keras_resnet.models.network import any_size
from keras_resnet.runtime.hardware import find_gpus, instruction_sets
from keras_resnet.runtime.precision import BFLOAT16_CAPABILITY
from keras_resnet.runtime.private import Call, all_layers, onednn_is_on, recorded_calls
from keras_resnet.tasks.base import UNFAMILIAR

# The most images and pixels in a batch.
GPU_BATCH, FOLDED_BATCH = (1024, 128 * 224**2), (256, 16 * 224**2)
# Below this many pixels in a call, folding would take longer than it saves.
FOLDING_PAYS = 100 * 224**2
# The paper's shorter sides for a crop of 224.
SCALES = (224, 256, 384, 480, 640)


class KerasRuntime(Runtime):
    """Folds the model anew for each call with many images, so that it follows any change to the model's weights."""

    def __init__(
        self,
        model: keras.Model,
        interface: ModelInterface,
        precision: Precision = "float32",
        familiarity: Familiarity | None = None,
        *,
        force_float32: bool = False,
    ) -> None:
        """`precision` is the folded graph's. The layers keep their own, unless `force_float32` overrides it."""
        super().__init__(interface, precision)
        self.model, self.familiarity, self.force_float32 = model, familiarity, force_float32
        self.on_gpu = bool(find_gpus())

    def folds(self, count: int) -> bool:
        many = count * self.preprocessing.height * self.preprocessing.width >= FOLDING_PAYS
        # On JAX and on a GPU, XLA fuses batch norm by itself.
        return many and keras.backend.backend() == "tensorflow" and not self.on_gpu

    def batch_size(self, count: int) -> int:
        if self.folds(count):
            return self._fitting(*FOLDED_BATCH)
        most, count = self._fitting(*(GPU_BATCH if self.on_gpu else CPU_BATCH)), max(1, count)
        # XLA compiles each shape, so calls with few images share the powers of two.
        return min(most, 1 << (count - 1).bit_length() if self.model.jit_compile else count)

    def network(self, count: int, wanted: str = OUTPUT) -> Network:
        familiarity = self.familiarity if wanted == UNFAMILIAR else None
        model = self._with_features if familiarity or wanted == FEATURES else self.model
        run = self._folded(self.precision) if self.folds(count) else self._unfolded(model, count, self.force_float32)

        def network(views: list[np.ndarray]) -> dict[str, np.ndarray]:
            outputs = run(views)
            flags = {UNFAMILIAR: familiarity.unfamiliar(outputs[FEATURES])} if familiarity else {}
            return {FEATURES: outputs[FEATURES]} if wanted == FEATURES else {OUTPUT: outputs[OUTPUT], **flags}

        return network

    def float32_network(self, count: int) -> Network | None:
        if self.precision == "float32":
            return None
        if self.folds(count):
            return self._folded("float32")
        # The same layers, with a compiled function of their own.
        return self._unfolded(keras.Model(self.model.inputs[0], self.model.outputs[0]), count, True)

    def _folded(self, precision: Precision) -> Network:
        from keras_resnet.inference.frozen import freeze

        with in_float32(self.model):
            frozen = freeze(self.model, self.preprocessing.shape)
        return (frozen if precision == "float32" else frozen.in_bfloat16()).network()

    def _unfolded(self, model: keras.Model, count: int, force_float32: bool) -> Network:
        size = self.batch_size(count)

        def network(views: list[np.ndarray]) -> dict[str, np.ndarray]:
            with in_float32(model) if force_float32 else nullcontext():
                outputs = keras.tree.flatten(run_batch(model, np.stack(views), size))
            return dict(zip((OUTPUT, FEATURES), outputs, strict=False))

        return network

    @cached_property
    def _with_features(self) -> keras.Model:
        try:
            (features,) = last_dense(self.model).inputs
            both = keras.Model(self.model.inputs[0], [self.model.outputs[0], features])
        except UserError:
            both = _RecordingFeatures(self.model)
            # Outside a traced function, whose errors Keras would bury in its own.
            both.call(keras.ops.zeros((1, *self.preprocessing.shape)))
        both.jit_compile = self.model.jit_compile
        return both


class _RecordingFeatures(keras.Model):
    """A model's output and features, where no graph leads to its last Dense layer: it is nested or subclassed."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="recording_features", dtype="float32")
        self.model = model

    def call(self, images: Any) -> Any:
        with recorded_calls(self.model) as calls:
            output = keras.tree.flatten(self.model(images, training=False))[0]
        if not (dense := last_dense_call(calls, output.shape[-1])):
            raise UserError(NO_DENSE_LAYER)
        return output, keras.ops.cast(dense.inputs, "float32")


def last_dense_call(calls: list[Call], columns: int) -> Call | None:
    """The last call of a Dense layer, if that has a unit for each of the output's columns, or a single one."""
    dense = [call for call in calls if isinstance(call.layer, keras.layers.Dense) and len(call.output.shape) == 2]
    return dense[-1] if dense and dense[-1].layer.units in (columns, 1) else None


class TenCrops(Runtime):
    """The mean over the paper's ten crops."""

    def __init__(self, single: KerasRuntime) -> None:
        self.single, self.preprocessing, self.precision = single, single.preprocessing, single.precision

    def view(self, pixels: np.ndarray) -> np.ndarray:
        return ten_crops(pixels, self.preprocessing)

    def batch_size(self, count: int) -> int:
        return max(1, self.single.batch_size(10 * count) // 10)

    def network(self, count: int, wanted: str = OUTPUT) -> Network:
        return self._averaging(self.single.network(10 * count))

    def float32_network(self, count: int) -> Network | None:
        network = self.single.float32_network(10 * count)
        return network and self._averaging(network)

    @staticmethod
    def _averaging(network: Network) -> Network:
        return lambda views: {OUTPUT: network(list(np.concatenate(views)))[OUTPUT].reshape(len(views), 10, -1).mean(1)}


class MultiScale(Runtime):
    """The mean over the whole image at each of the paper's scales, which global pooling allows."""

    def __init__(self, single: KerasRuntime) -> None:
        if single.precision != "float32":
            raise UserError("Multi-scale evaluation runs in float32 only.")
        self.model, self.preprocessing, self.precision = any_size(single.model), single.preprocessing, "float32"
        # Nearly every photo has a shape of its own, which XLA would compile anew.
        self.model.jit_compile = False

    def view(self, pixels: np.ndarray) -> np.ndarray:
        return pixels

    def batch_size(self, count: int) -> int:
        return 1

    def network(self, count: int, wanted: str = OUTPUT) -> Network:
        def mean(images: list[np.ndarray]) -> dict[str, np.ndarray]:
            sides = (round(side * self.preprocessing.side / 224) for side in SCALES)
            views = (whole_view(images[0], self.preprocessing, side) for side in sides)
            return {OUTPUT: np.mean([run_batch(self.model, view[None], 1) for view in views], axis=0)}

        return mean


def run_batch(model: keras.Model, images: np.ndarray, size: int) -> Any:
    """A short batch is padded, because a new shape would be traced or compiled again."""
    count = len(images)
    if count < size:
        images = np.pad(images, [(0, size - count)] + [(0, 0)] * (images.ndim - 1))
    # A model with declared inputs casts them on its device, so a quarter of the bytes go there.
    if images.dtype != np.uint8 or not getattr(model, "inputs", None):
        images = images.astype(np.float32)
    return keras.tree.map_structure(lambda rows: rows[:count], model.predict_on_batch(images))


def why_bfloat16_is_slow(*, on_cpu: bool = False) -> str | None:
    """None where this machine computes in it natively."""
    if not on_cpu and (gpus := find_gpus()):
        return None if gpus[0].compute_capability >= BFLOAT16_CAPABILITY else f"{gpus[0].name} has no bfloat16 units"
    if "avx512_bf16" not in instruction_sets():
        return "This processor has no bfloat16 instructions (AVX512-BF16 or AMX)"
    if keras.backend.backend() == "tensorflow" and not onednn_is_on():
        return "TensorFlow uses the processor's bfloat16 instructions only with TF_ENABLE_ONEDNN_OPTS=1"
    return None


def use_bfloat16(model: keras.Model) -> None:
    """For the stem and the stages. The weights, the normalisation and the head stay float32."""
    for stage in (stage for network in networks_in(model) for stage in Stages(network)):
        for layer in stage.layers:
            layer.dtype_policy = "mixed_bfloat16"


@contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """Mixed precision keeps its weights in float32, so only the policies have to change."""
    policies = [(layer, layer.dtype_policy) for layer in all_layers(model) if layer.compute_dtype != "float32"]
    try:
        for layer, _ in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy
