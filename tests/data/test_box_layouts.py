import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_resnet import UserError
from keras_resnet.data.readers.coco import coco_ids
from tests.data.box_formats import NAMES, SCENES, coco, opened, photo, put, scenes_of, voc, write, yolo
from tests.helpers import saved

LISTED = f"names: {list(NAMES)}\n"
NUMBERED = "names:\n" + "".join(f"  {index}: {name}\n" for index, name in reversed(list(enumerate(NAMES))))
FOLDERS = "train: images/train\nval: images/val\ntest: images/test\n"
ULTRALYTICS = ("images/{s}/{n}.jpg", "labels/{s}/{n}.txt")
LAYOUTS = {
    "VOC": ("JPEGImages/{n}.jpg", "Annotations/{n}.xml", [("ImageSets/Main/{s}.txt", "{n}\n")]),
    "VOCdevkit": (
        "VOCdevkit/VOC2007/JPEGImages/{n}.jpg",
        "VOCdevkit/VOC2007/Annotations/{n}.xml",
        [
            ("VOCdevkit/VOC2007/ImageSets/Main/{s}.txt", "{n}\r\n"),
            ("VOCdevkit/VOC2007/ImageSets/Main/trainval.txt", "a\nb\nc\nd\n"),
            ("VOCdevkit/VOC2007/ImageSets/Main/ant_test.txt", "{n} -1\n"),
            ("VOCdevkit/VOC2007/ImageSets/Segmentation/test.txt", "{n}\n"),
        ],
    ),
    "VOC in split folders": ("{S}/{n}.jpg", "{S}/{n}.xml"),
    "VOC in two trees": ("images/{s}/{n}.JPG", "annotations/{s}/{n}.xml"),
    "COCO": ("{s}2017/{n}.jpg", "annotations/instances_{s}2017.json", [("annotations/captions_val2017.json", "{")]),
    "COCO over one folder": ("images/{n}.jpg", "{s}.json"),
    "COCO in split folders": ("{S}/{n}.jpg", "{S}/_annotations.coco.json"),
    "one COCO file": ("{s}/{n}.jpg", "result.json"),
    "YOLO": (*ULTRALYTICS, [("set.yaml", f"path: ../datasets/set\n{FOLDERS}{NUMBERED}")]),
    "YOLO from Windows": (*ULTRALYTICS, [("set.yml", "path: C:\\set\n" + FOLDERS.replace("/", "\\") + LISTED)]),
    "YOLO from Roboflow": (
        "{S}/images/{n}.jpg",
        "{S}/labels/{n}.txt",
        [("data.yaml", f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 4\n{LISTED}")],
    ),
    "YOLO whose YAML omits test": (
        "{S}/images/{n}.jpg",
        "{S}/labels/{n}.txt",
        [("data.yaml", f"train: ../train/images\nval: ../valid/images\n{LISTED}")],
    ),
    "YOLO with lists": (
        "images/{n}.jpg",
        "labels/{n}.txt",
        [
            ("{s}.txt", "./images/{n}.jpg\n"),
            ("data.yaml", f"train: [train.txt]\nval: val.txt\ntest: test.txt\n{LISTED}"),
        ],
    ),
    "YOLO with classes.txt": ("{s}/{n}.jpg", "{s}/{n}.txt", [("{s}/classes.txt", "\n".join(NAMES))]),
    "Darknet": ("obj/{n}.jpg", "obj/{n}.txt", [("{s}.txt", "data/obj/{n}.jpg\n"), ("obj.names", "\n".join(NAMES))]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_boxes(tmp_path, layout):
    data = opened(write(tmp_path, *LAYOUTS[layout]))
    assert (data.task, data.class_names, data.left_out) == ("detect", ("ant", "sea lion", "zebra"), {})
    assert scenes_of(data) == SCENES
    for file in tmp_path.glob("*.y*ml"):
        assert scenes_of(opened(file)) == SCENES


@st.composite
def drawn_scenes(draw):
    height, width = draw(st.integers(8, 90)), draw(st.integers(8, 90))
    x, y = (st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted) for side in (width, height))
    box = st.builds(lambda name, x, y: (name, x[0], y[0], x[1], y[1]), st.sampled_from(NAMES), x, y)
    # VOC writes a single pixel as it does a click.
    box = box.filter(lambda box: (box[3] - box[1], box[4] - box[2]) != (1, 1))
    rest = draw(
        st.lists(st.tuples(st.sampled_from(["train", "val"]), st.lists(box, max_size=3, unique=True)), max_size=2)
    )
    first = "train", draw(st.lists(box, min_size=1, max_size=4, unique=True))
    # A COCO file or a YOLO folder without any box counts as unlabelled.
    return dict(zip("abcd", [first, ("val", [draw(box)]), *rest], strict=False)), (height, width)


@given(drawn_scenes())
def test_the_three_formats_read_the_same(drawn):
    scenes, size = drawn
    with tempfile.TemporaryDirectory() as folder:
        for layout in "VOC", "COCO", "YOLO":
            data = opened(write(Path(folder, layout), *LAYOUTS[layout], scenes=scenes, size=size))
            assert scenes_of(data) == scenes
            assert data.class_names == tuple(sorted({box[0] for _, boxes in scenes.values() for box in boxes}))


def test_a_zip_and_a_coco_file_are_data(tmp_path):
    root = write(tmp_path / "set", *LAYOUTS["COCO"])
    assert scenes_of(opened(shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set"))) == SCENES
    assert scenes_of(opened(root / "annotations/instances_val2017.json")) == {"d": ("train", SCENES["d"][1])}


@pytest.mark.parametrize("layout", ["VOC in split folders", "COCO", "COCO in split folders", "YOLO"])
def test_a_namesake_never_stands_in_for_a_missing_image(tmp_path, layout):
    write(tmp_path, *LAYOUTS[layout])
    write(tmp_path, *LAYOUTS[layout], scenes={"a": ("test", [("ant", 1, 1, 9, 9)]), "e": SCENES["e"]})
    data = opened(tmp_path)
    assert [len(each.classes) for each in data.splits["test"].labels] == [1, 1]
    data.splits["test"].source(0).unlink()
    data = opened(tmp_path)
    assert scenes_of(data) == SCENES
    assert list(data.left_out.values()) == ["its image is missing"]


def test_masks_are_neither_classes_nor_photos(tmp_path):
    write(tmp_path, *LAYOUTS["VOC"])
    for name in "SegmentationClass/a.png", "SegmentationClass/b.png", "SegmentationObject/a.png":
        put(tmp_path / name, saved(Image.new("P", (64, 40)), "PNG"))
    (tmp_path / "JPEGImages/b.jpg").unlink()
    data = opened(tmp_path)
    assert scenes_of(data) == {name: scene for name, scene in SCENES.items() if name != "b"}
    assert data.left_out["Annotations/b.xml"] == "its image is missing"


def test_no_path_leads_out_of_the_folder_unless_the_yaml_file_is_data(tmp_path):
    outside = write(tmp_path / "elsewhere", *ULTRALYTICS)
    private = outside / "images/train/a.jpg"
    photo(tmp_path / "coco/x.jpg")
    box = [("ant", 1, 1, 9, 9)]
    put(tmp_path / "coco/all.json", coco({"x.jpg": box, str(private): box, "../elsewhere/images/train/b.jpg": box}))
    for data in opened(tmp_path / "coco"), opened(tmp_path / "coco/all.json"):
        assert list(scenes_of(data)) == ["x"]
        assert list(data.left_out.values()) == ["its image is missing"] * 2

    write(tmp_path / "yolo", "{n}.jpg", "{n}.txt", [("data.yaml", f"path: ../elsewhere\n{FOLDERS}{LISTED}")])
    with pytest.raises(UserError, match="only if the YAML file itself is DATA"):
        opened(tmp_path / "yolo")
    data = opened(tmp_path / "yolo/data.yaml")
    assert scenes_of(data) == SCENES
    assert f"data.yaml leads to {outside}." in data.notes


def test_yolo_backgrounds_and_splits_that_are_absent_repeated_or_unlabelled(tmp_path):
    write(tmp_path, *ULTRALYTICS, [("data.yaml", f"train: images/train\nval: images/train\ntest: gone\n{LISTED}")])
    (tmp_path / "labels/train/c.txt").unlink()
    data = opened(tmp_path)
    assert scenes_of(data) == SCENES
    assert all(text in str(data.notes) for text in ("background (1): images/train/c.jpg", "test: gone", "(1): val"))
    put(tmp_path / "data.yaml", FOLDERS + LISTED)
    shutil.rmtree(tmp_path / "labels/test")
    assert opened(tmp_path).left_out == {"images/test/e.jpg": "has no annotation"}


def test_of_two_formats_the_one_with_splits_is_read(tmp_path):
    write(tmp_path, "images/{n}.jpg", "xml/{n}.xml")
    data = opened(write(tmp_path, *LAYOUTS["COCO over one folder"]))
    assert scenes_of(data) == SCENES
    assert "COCO boxes" in data.notes[0]
    photo(tmp_path / "images/f.jpg")
    put(tmp_path / "xml/f.xml", voc(SCENES["b"][1]))
    with pytest.raises(UserError, match="two sets of labels"):
        opened(write(tmp_path, *LAYOUTS["COCO over one folder"], scenes=SCENES | {"g": SCENES["a"]}))


def pets(root, image, annotation, boxes=(("zebra", 1, 1, 9, 9),), annotated=4):
    for name in "pug", "tabby":
        for number in range(4):
            photo(root / image.format(c=name, n=number))
            if number < annotated:
                put(root / annotation.format(c=name, n=number), (yolo if ".txt" in annotation else voc)(boxes))
    return root


@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ("Images/{c}/{n}.jpg", "Annotation/{c}/{n}"),
        ("images/{c}/{n}.jpg", "labels/{c}/{n}.txt"),
        ("images/{c}_{n}.jpg", "annotations/{c}_{n}.xml"),
    ],
)
def test_boxes_that_cover_the_images_win_over_names(tmp_path, image, annotation):
    data = opened(pets(tmp_path, image, annotation))
    assert (data.task, len(data.splits["train"])) == ("detect", 8)
    assert "--task classify" in data.notes[1]
    for classes in opened(tmp_path, task="classify"), opened(tmp_path, boxes=False), opened(tmp_path, "classify"):
        assert (classes.task, classes.class_names) == ("classify", ("pug", "tabby"))


@pytest.mark.parametrize("image", ["images/{c}_{n}.jpg", "images/{c}/{c}_{n}.jpg"])
def test_classes_beside_some_boxes_ask_for_the_task(tmp_path, image):
    pets(tmp_path, image, "annotations/xmls/{c}_{n}.xml", annotated=2)
    with pytest.raises(UserError, match="--task detect for the first or --task classify for the second"):
        opened(tmp_path)
    assert len(opened(tmp_path, task="classify").splits["train"]) == 8
    for boxes in opened(tmp_path, task="detect"), opened(tmp_path, boxes=True), opened(tmp_path, "detect"):
        assert (boxes.task, len(boxes.splits["train"])) == ("detect", 4)


def test_other_files_leave_class_folders_alone_and_broken_boxes_stop(tmp_path):
    pets(tmp_path, "{c}/{n}.jpg", "", annotated=0)
    for name, text in {"pug/0.txt": "a dog", "meta.json": '{"images": [1]}', "pug/1.xml": "<exif/>"}.items():
        put(tmp_path / name, text)
    assert opened(tmp_path).notes == ("The labels are the names of the folders.",)
    put(tmp_path / "pug/1.xml", "<annotation><object>")
    with pytest.raises(UserError, match=r"not well-formed.*--task classify"):
        opened(tmp_path)
    assert opened(tmp_path, task="classify").class_names == ("pug", "tabby")


def test_two_downloads_never_share_one_numbering(tmp_path):
    write(tmp_path / "yard", *LAYOUTS["YOLO from Roboflow"])
    write(tmp_path / "shed/shed", *LAYOUTS["YOLO from Roboflow"])
    with pytest.raises(UserError, match=r"yard/data.yaml and .*shed/data.yaml"):
        opened(tmp_path)


@pytest.mark.parametrize("layout", ["VOC", "COCO", "YOLO", "YOLO with lists"])
def test_odd_names_lose_no_box(tmp_path, layout):
    scenes = {"a": SCENES["a"], "a.jpg": SCENES["b"], "my\u00a0c": SCENES["b"], "d": SCENES["d"], "e": SCENES["e"]}
    write(tmp_path, *LAYOUTS[layout], scenes=scenes)
    assert scenes_of(opened(tmp_path)) == scenes
    for path in tmp_path.rglob("my*.jpg"):
        path.rename(path.with_name("my c.jpg"))
    assert scenes_of(opened(tmp_path))["my c"] == SCENES["b"]


def test_voc_ids_may_have_folders(tmp_path):
    write(tmp_path, "JPEGImages/{n}/0.jpg", "Annotations/{n}/0.xml", [("ImageSets/Main/{s}.txt", "{n}/0\n")])
    found = {part: [len(each.classes) for each in split.labels] for part, split in opened(tmp_path).splits.items()}
    assert found == {"train": [2, 1, 0], "val": [1], "test": [1]}


def test_coco_ids_are_those_of_the_files(tmp_path):
    document = json.loads(coco({"x\\a.jpg": SCENES["a"][1], "x/b.jpg": [], "y/b.jpg": []}, key=str))
    document["categories"].append({"id": 99, "name": "ant"})
    images, categories = coco_ids(put(tmp_path / "train/all.json", json.dumps(document)))
    assert images == {"a.jpg": "100", "x/a.jpg": "100", "x/b.jpg": "101", "y/b.jpg": "102"}
    assert categories == {"zebra": 0, "unused": 7, "ant": 14, "sea lion": 21}
    put(tmp_path / "test/all.json", coco({"e.jpg": []}))
    assert coco_ids(tmp_path) == (images | {"e.jpg": 100}, categories)
    put(tmp_path / "val/all.json", coco({"d.jpg": [], "e.jpg": []}))
    with pytest.raises(UserError, match="different ids"):
        coco_ids(tmp_path)
