"""Boxes around objects."""

from keras_resnet.tasks.detect.task import Detect as Detect
