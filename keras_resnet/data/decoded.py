# SHIM
from keras_resnet.data.cache import cache_budget, decode_once
from keras_resnet.data.cache import with_signatures as signed
from keras_resnet.data.statistics import centre_views, measure_normalisation, measure_pixel_range, sample_views

__all__ = [
    "cache_budget",
    "centre_views",
    "decode_once",
    "measure_normalisation",
    "measure_pixel_range",
    "sample_views",
    "signed",
]
