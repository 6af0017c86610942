"""What a name says about images: its split, or that it is no class. No name is evidence that it is one."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from keras_resnet.data.dataset import as_text

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
IMAGES = {"image", "images", "img", "imgs", "jpegimages"}
# Words that say what a folder or list holds, and nothing of a class.
GENERIC = IMAGES | {"photos", "pictures", "jpg", "data", "dataset", "set", "split", "list", "labels", "annotations"}
# With a number, these name images that belong on one side of a split, or only a batch of images.
SOURCES = {"patient", "subject", "participant", "person", "case", "video", "clip"}
BATCHES = {"day", "batch", "part", "fold", "session"}
DATE_OR_CAMERA_FOLDER = re.compile(r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d[\W\d_]*|DCIM|[1-9]\d\d[A-Z_]{5}")


def folded(name: str) -> str:
    """The same for names that differ in case, in the coding of accents, or in their kind of space."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", as_text(name)).casefold()


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def split_of(name: str, siblings: Sequence[str] = ()) -> str | None:
    """The split that a name means: `Train`, `training_set`, `val2017`, or `seg_test` beside `seg_train`."""
    part, rest = _split_and_rest(name)
    twins = (_split_and_rest(other) for other in siblings if part)
    return part if not rest or any(kind not in (None, part) and own == rest for kind, own in twins) else None


def splits_of(names: Collection[str]) -> dict[str, str]:
    """The splits among names that stand together. Beside a validation split, `eval` is the test split."""
    mentioning = list(filter(mentioned_split, names))
    found = {name: part for name in mentioning if (part := split_of(name, mentioning))}
    evals = {name for name in found if is_evaluation(name)}
    others = {part for name, part in found.items() if name not in evals}
    return found | dict.fromkeys(evals, "test") if "val" in others and "test" not in others else found


def is_evaluation(name: str) -> bool:
    return any(word.startswith("eval") for word in words(name))


def mentioned_split(name: str) -> str | None:
    return _split_and_rest(name)[0]


def _split_and_rest(name: str) -> tuple[str | None, list[str]]:
    found = [re.sub(r"(?<=...)(set|data|list|images)$", "", word) for word in words(name) if word not in GENERIC]
    parts = {SPLIT_WORDS[word] for word in found if word in SPLIT_WORDS}
    return parts.pop() if len(parts) == 1 else None, [word for word in found if word not in SPLIT_WORDS]


def is_generic(name: str) -> bool:
    return bool(found := set(words(name))) and found <= GENERIC


def is_batch(name: str, kinds: set[str] = BATCHES | SOURCES) -> bool:
    """Whether a folder is one of a numbered series, as `day2`, `patient_07` and `skin_images_part_1` are."""
    *rest, last = words(name) or [""]
    return last in kinds and any(map(str.isdigit, name)) and (not rest or not GENERIC.isdisjoint(rest))


def is_serial(name: str) -> bool:
    """Whether a name is a record's number, as `OAS1_0001` and `v_Archery_g01_c01` are, and `Boeing 737-300` is not."""
    numbers = re.findall(r"\d+", name)
    counted = any(re.fullmatch(r"0\d+|(?!(19|20)\d\d$)\d{4,}", number) for number in numbers)
    # A class may have its own number before its name, as `001.Boeing_737` has.
    return len(numbers) > 1 and counted and bool(words(name)) and not re.match(r"\d+[\W_]+[^\W\d_]{3}|n\d{8}", name)
