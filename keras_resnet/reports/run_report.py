# SHIM
from keras_resnet.reports.drawing import Picture, with_heat  # noqa: F401
from keras_resnet.reports.page import weakest_first, write_review_page, write_run_report  # noqa: F401
