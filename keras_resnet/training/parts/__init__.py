"""The parts of `train`, for a `model.fit` of the user's own."""
