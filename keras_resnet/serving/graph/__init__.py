"""The TensorFlow graph of an export: the frozen network, and image decoding around it."""
