"""The ops that turn a model's output into probabilities."""

from typing import Any

import tensorflow as tf

from keras_resnet.inference.activation import Activation


def with_activation(output: Any, activation: Activation, units: int) -> Any:
    """Add the ops that give one column for each class. A single unit is the second of two classes."""
    with output.graph.as_default():
        rows = output if output.shape.as_list()[1:] == [units] else tf.reshape(output, [-1, units])
        rows = {"softmax": tf.nn.softmax, "sigmoid": tf.sigmoid, "none": tf.identity}[activation](
            tf.cast(rows, tf.float32)
        )
        return rows if units > 1 else tf.concat([1 - rows, rows], 1)
