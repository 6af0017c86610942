"""Every process of the tests runs this. TensorFlow makes so many objects that collecting takes a fifth of the time."""

import gc

gc.set_threshold(50_000)
