# SHIM
from keras_resnet.config.settings import DEPTH as DEPTH
from keras_resnet.config.settings import PHOTO_NETWORK as PHOTO_NETWORK
from keras_resnet.config.settings import PHOTO_PREPROCESSING as PHOTO_PREPROCESSING
from keras_resnet.config.settings import PRETRAINED_SEARCH_DEPTHS as PRETRAINED_SEARCH_DEPTHS
from keras_resnet.config.settings import PRETRAINED_SEARCH_SHORTCUTS as PRETRAINED_SEARCH_SHORTCUTS
from keras_resnet.config.settings import SEARCH_DEPTHS as SEARCH_DEPTHS
from keras_resnet.config.settings import STUDY_DEPTHS as STUDY_DEPTHS
from keras_resnet.config.settings import SUMMARY_DEPTH as SUMMARY_DEPTH
from keras_resnet.config.settings import default_family as default_family
