"""The networks that are used where the user names none."""

from keras_resnet.config.architecture import Family
from keras_resnet.config.settings import TrainSettings

DEPTH: dict[Family, int] = {"imagenet": 18, "cifar": 20}
SUMMARY_DEPTH = 50
SEARCH_DEPTHS: dict[Family, tuple[int, ...]] = {"imagenet": (18, 34), "cifar": (20, 32)}
PRETRAINED_SEARCH_DEPTHS = (18, 34, 50)
# The paper's pairs for showing degradation.
STUDY_DEPTHS: dict[Family, tuple[int, ...]] = {"imagenet": (18, 34), "cifar": (20, 56)}


def default_family(settings: TrainSettings, *, photos: bool, large: bool) -> Family:
    """Four stages for ImageNet weights and for images over 64 pixels, else three."""
    return settings.family or (
        "imagenet" if large or settings.starting_weights(photos=photos) == "imagenet" else "cifar"
    )
