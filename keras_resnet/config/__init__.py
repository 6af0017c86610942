"""Frozen records. Nothing here imports Keras or TensorFlow."""
