"""The networks, built from an `Architecture`."""

# Importing Keras imports our layers, to register them. That must not happen while one of them is half imported.
import keras  # noqa: F401
