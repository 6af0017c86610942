# SHIM
from keras_resnet.reports.charts import precision_recall  # noqa: F401
from keras_resnet.reports.drawing import FALSE, FOUND, IGNORED, LEGEND, MISSED, SIDE, Judged  # noqa: F401
