"""Search jobs on Keras Tuner."""
