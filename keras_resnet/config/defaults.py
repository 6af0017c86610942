"""The networks that are used where the user names none."""

from keras_resnet.config.architecture import Family
from keras_resnet.config.preprocessing import Preprocessing
from keras_resnet.config.settings import TrainSettings

DEPTH: dict[Family, int] = {"imagenet": 18, "cifar": 20}
# The most accurate by cross-validation on a few hundred photos, of the networks that take seconds on a CPU.
PHOTO_NETWORK = {"depth": 50, "shortcut": "D"}
# How fine-tuning from "imagenet" weights sees a photo.
PHOTO_PREPROCESSING = Preprocessing(height=224, width=224, interpolation="bicubic")
PHOTO_NETWORK_NOTE = (
    "The default network is the accurate choice. --depth 18 has 42% of its multiply-adds, "
    "so it trains and answers about twice as fast, and is usually a few points less accurate."
)
SUMMARY_DEPTH = 50
SEARCH_DEPTHS: dict[Family, tuple[int, ...]] = {"imagenet": (18, 34), "cifar": (20, 32)}
PRETRAINED_SEARCH_DEPTHS = (18, 34, 50)
PRETRAINED_SEARCH_SHORTCUTS = ("B", "D")
# The paper's pairs for showing degradation.
STUDY_DEPTHS: dict[Family, tuple[int, ...]] = {"imagenet": (18, 34), "cifar": (20, 56)}


def default_family(settings: TrainSettings, *, photos: bool, large: bool) -> Family:
    """Four stages for ImageNet weights and for images over 64 pixels, else three."""
    return settings.family or (
        "imagenet" if large or settings.starting_weights(photos=photos) == "imagenet" else "cifar"
    )
