import json
import os

import numpy as np
import pytest
from PIL import ExifTags, Image

from keras_resnet import UserError
from keras_resnet.data.readers.annotations import MAX_IMAGE_FILE, MAX_SPLIT_FILE
from keras_resnet.data.targets import CROWD, DIFFICULT, MAX_BOXES
from tests.data.box_formats import NAMES, coco, opened, photo, put, scenes_of, voc, yolo

BOX, OTHER = ("ant", 8, 4, 24, 16), ("ant", 9, 4, 24, 16)


def one_image(root, name, text):
    photo(root / "a.jpg")
    put(root / "classes.txt", "\n".join(NAMES))
    put(root / name, text)
    return root


HAND = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
TURNED = "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes>"


def labelme(*shapes):
    listed = [{"label": "ant", "shape_type": kind, "points": points, "group_id": 1} for kind, points in shapes]
    return json.dumps({"shapes": listed, "imagePath": "..\\a.jpg", "imageHeight": 40, "imageWidth": 64})


WRITTEN = {
    "parts and the difficult mark": ("a.xml", voc([BOX], extra=f"{HAND}<difficult>1</difficult>"), DIFFICULT),
    "floats and no size": ("a.xml", voc([("ant", 8.0, 4.0, 24.0, 16.0)], (0, 0)), 0),
    "a file of another name": ("7.xml", voc([BOX], filename="C:\\photos\\a.jpg"), 0),
    "a crowd and string ids": ("a.json", coco({"a.jpg": [BOX]}, key=str, iscrowd=1), CROWD),
    "an outline alone": ("a.json", coco({"a.jpg": [BOX]}, bbox=[], segmentation=[[8, 4, 24, 9, 10, 16]]), 0),
    "a polygon": ("a.txt", "2 0.125 0.1 0.375 0.2 0.2 0.4\n", 0),
    "a confidence": ("a.txt", "\ufeff2.0\t0.25 0.25 0.25 0.3 0.9\r\n\r\n", 0),
    "a namespace and capitals": (
        "a.xml",
        voc([BOX])
        .replace("<annotation>", '<Annotation xmlns="urn:voc">')
        .replace("/ann", "/Ann")
        .replace("obj", "Obj"),
        0,
    ),
    "CVAT's rotation": ("a.json", coco({"a.jpg": [("ant", 10, 2, 22, 18)]}, attributes={"rotation": 90}), 0),
    "CVAT's rotation in VOC": ("a.xml", voc([("ant", 10, 2, 22, 18)], extra=TURNED), 0),
    "CVAT's mask": ("a.json", coco({"a.jpg": [BOX]}, iscrowd=1, segmentation={"counts": [2560]}, attributes={}), 0),
    "labelme's rectangle": ("a.json", labelme(("rectangle", [[24, 4], [8, 16]])), 0),
    "labelme's parts": ("b.json", labelme(("polygon", [[8, 4], [9, 9], [9, 4]]), ("polygon", [[24, 16], [20, 9]])), 0),
    "a table of corners": ("a.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,40,ant,8,4,24,16", 0),
    "a table of extents": ("a.csv", "Image;x;y;Width;Height;Label\na.jpg;8,0;4;16;12;ant", 0),
    "a table of centres": ("a.csv", "image,label,x_center,y_center,w,h\na,ant,0.25,0.25,0.25,0.3", 0),
    "a table with bbox": ("a.csv", 'image_id,name,bbox\na,ant,"[8, 4, 24, 16]"', 0),
    "a table without a header": ("a.csv", "a.jpg,8,4,24,16,ant", 0),
    "makesense's table": (
        "a.csv",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\nant,8,4,16,12,a.jpg,64,40",
        0,
    ),
    "halved since": ("a.xml", voc([("ant", 16, 8, 48, 32)], (80, 128)), 0),
    "stretched since": ("a.json", coco({"a.jpg": [("ant", 16, 4, 48, 16)]}, (40, 128)), 0),
    "a size that the box doesn't fit": ("a.xml", voc([BOX], (10, 16)), 0),
}


@pytest.mark.parametrize("case", WRITTEN)
def test_a_box_is_read_however_it_is_written(tmp_path, case):
    name, text, mark = WRITTEN[case]
    data = opened(one_image(tmp_path, name, text))
    assert scenes_of(data) == {"a": ("train", [BOX])}
    assert data.splits["train"].labels[0].marks.tolist() == [mark]
    assert ("stated size" in str(data.notes)) == ("since" in case or "fit" in case)


def turned_photo(path, orientation):
    """Stored, its bright patch is BOX."""
    pixels, exif = np.zeros((40, 64), np.uint8), Image.Exif()
    pixels[4:16, 8:24], exif[ExifTags.Base.Orientation] = 255, orientation
    Image.fromarray(pixels).save(path, exif=exif)


def patch(pixels):
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_boxes_stay_on_their_object_whether_or_not_the_tool_applied_exif(tmp_path, suffix):
    for orientation in range(1, 9):
        turned_photo(tmp_path / f"{orientation}.{suffix}", orientation)
        put(tmp_path / f"{orientation}.xml", voc([BOX]))
    split = opened(tmp_path).splits["train"]
    upright = [patch(split.image(row)) for row in range(8)]
    assert [each.pixels[0].round(6).tolist() for each in split.labels] == upright
    for write, ending in (voc, "xml"), (yolo, "txt"):
        for row, corners in enumerate(upright):
            (tmp_path / f"{row + 1}.xml").unlink()
            put(tmp_path / f"{row + 1}.{ending}", write([("ant", *corners)], split.image(row).shape[:2]))
        data = opened(tmp_path)
        assert [each.pixels[0].round(2).tolist() for each in data.splits["train"].labels] == upright
        assert "taken as drawn after the EXIF" in str(data.notes)


def test_what_is_mended_or_left_out_is_named(tmp_path):
    bad = [("ant", 9, 9, 9, 20), ("ant", 4, 4, 5, 5), ("zebra", 70, 0, 80, 9), ("Ant", 50, -5, 70, 20)]
    one_image(tmp_path, "a.xml", voc([BOX, BOX, OTHER, *bad]))
    for name, text in {"b": voc([BOX], (64, 40)), "c": voc(bad[:1]), "cut": voc([BOX])}.items():
        put(photo(tmp_path / f"{name}.jpg").with_suffix(".xml"), text)
    put(tmp_path / "cut.jpg", b"")
    put(tmp_path / "gone.xml", voc([BOX], filename="a.jpg"))
    photo(tmp_path / "new.jpg")
    data = opened(tmp_path)
    assert scenes_of(data) == {"a": ("train", [BOX, OTHER, ("ant", 50, 0, 64, 20)])}
    assert data.sizes.tolist() == [[40, 64]]
    assert data.left_out.keys() == {"b.jpg", "c.jpg", "cut.jpg", "gone.xml", "new.jpg"}
    assert set(data.notes) >= {
        "Boxes that are written twice count once (1): a.jpg.",
        "The class 'Ant' is read as 'ant'.",
        "Boxes with no area are left out (3): 'ant' in a.jpg, 'ant' in a.jpg, 'ant' in c.jpg.",
        "Boxes outside their picture are left out (1): 'zebra' in a.jpg.",
        "Boxes that reach past their picture are clipped (1): 'Ant' in a.jpg.",
        "Classes without a usable box are left out (1): 'zebra'.",
    }


REFUSED = {
    "declares XML entities": ("a.xml", '<!DOCTYPE annotation [<!ENTITY e "ant">]>' + voc([("&e;", 1, 1, 9, 9)])),
    "not well-formed": ("a.xml", voc([BOX])[:-9]),
    "<xmax> of 'ant' in .* is 'nan'": ("a.xml", voc([("ant", 1, 1, "nan", 9)])),
    "has no <name>": ("a.xml", voc([("", 1, 1, 9, 9)])),
    "has no usable box": ("a.xml", voc([])),
    f"limit is {MAX_BOXES} an image": ("a.xml", voc([("ant", 1, 1, 9 + n / 100, 9) for n in range(MAX_BOXES + 1)])),
    "category_id 5 of annotation 1": ("a.json", coco({"a.jpg": [BOX]}, category_id=5)),
    "should be .left, top": ("a.json", coco({"a.jpg": [BOX]}, bbox=[1, 2])),
    "look like fractions": ("a.json", coco({"a.jpg": [BOX]}, bbox=[0.1, 0.2, 0.3, 0.4])),
    "not valid JSON": ("a.json", coco({"a.jpg": [BOX]})[:-5]),
    "match none of its images": ("a.json", coco({"b.jpg": [BOX]})),
    "class 4 in line 2 .* classes.txt has 4": ("a.txt", yolo([BOX]) + "4 0.5 0.5 0.1 0.1"),
    "3 values in line 2": ("a.txt", yolo([BOX]) + "0 0.5 0.5"),
    "holds the boxes' classes": ("a.csv", 'image_id,bbox,source\na,"[8, 4, 24, 16]",usask'),
    "corner or at the centre": ("a.csv", "image,label,x,y,w,h\na,ant,0.25,0.25,0.25,0.3"),
    "looks like pixels": ("a.txt", "0 16 10 16 12"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_annotation_stops_with_its_cause(tmp_path, message):
    with pytest.raises(UserError, match=message):
        opened(one_image(tmp_path, *REFUSED[message]))


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("a.xml", voc([BOX]), MAX_IMAGE_FILE),
        ("a.txt", yolo([BOX]), MAX_IMAGE_FILE),
        ("a.json", coco({"a.jpg": [BOX]}), MAX_SPLIT_FILE),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, name, text, limit):
    os.truncate(one_image(tmp_path, name, text) / name, limit + 1)
    with pytest.raises(UserError, match="The limit for such a file"):
        opened(tmp_path)


def test_yaml_names_stay_text_and_keypoints_are_no_outline(tmp_path):
    one_image(tmp_path, "a.txt", "0 0.25 0.25 0.25 0.3 0.9 0.9\n1 0.25 0.25 0.25 0.3 0 0")
    put(tmp_path / "data.yaml", "names: [no, 007]\nkpt_shape: [1, 2]\n")
    assert scenes_of(opened(tmp_path)) == {"a": ("train", [("no", *BOX[1:]), ("007", *BOX[1:])])}
