"""The folded network, which predictions and exports share. Needs TensorFlow."""
