"""Prediction and evaluation, with any kind of MODEL."""
