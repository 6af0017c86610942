from itertools import combinations

import numpy as np
import pytest

from keras_resnet import UserError
from keras_resnet.config.data import DataOptions
from keras_resnet.data.readers import columns
from keras_resnet.data.sources import open_data
from tests.data.published import write


@pytest.mark.parametrize(
    ("cells", "several"),
    [
        (["cat", "dog", "owl", "cat dog", "owl cat"], True),
        (["cat;dog", "owl"], True),
        (["['cat']", "['cat', 'dog']"], True),
        (['"cat, dog"', "cat", '"dog, owl"'], True),
        (["red apple", "green apple", "red pepper", "green pepper"], False),
        (["tomato blight", "tomato late blight", "potato blight", "potato late blight"], False),
        (["dog", "hot dog", "golden retriever"], False),
        (['"tench, Tinca tinca"', '"goldfish, Carassius auratus"'], False),
    ],
)
def test_several_labels_in_a_cell_never_become_a_class(tmp_path, cells, several):
    write(tmp_path, "{id}.jpg")
    quoted = [f'"{cell}"' if cell.startswith("[") else cell for cell in cells]
    (tmp_path / "a.csv").write_text("path,label\n" + "".join(f"{n}.jpg,{cell}\n" for n, cell in enumerate(quoted)))
    data = open_data(tmp_path / "a.csv")
    assert data.task == ("multilabel" if several else "classify")
    assert not any(" " in name for name in data.class_names) if several else len(data.class_names) == len(cells)


def test_spaces_separate_labels_only_on_strong_evidence():
    planet = [" ".join([sky, *land]) for sky in ("clear", "haze") for n in range(4) for land in combinations("abcd", n)]
    assert columns.find_separator(planet, "label") == "space"
    assert columns.find_separator(["cat", "dog", "owl", "cat dog", "owl cat"], "label") == "space"
    with pytest.raises(UserError, match="--label-separator space"):
        columns.find_separator(["red", "pepper", "red pepper"], "label")


def test_blank_cells_mean_no_label_only_among_several():
    assert columns.from_names(["a b", "", "NA"], "space") == [("a", "b"), (), None]
    assert columns.from_names(["1.0", "1", "", "NA"], "none") == [("1",), ("1",), None, None]
    assert columns.from_names(["EU", "NA"], "none") == [("EU",), ("NA",)]
    assert columns.from_marks("ab", [["x", ""], ["", ""]])[0] == [("a",), ()]
    assert columns.from_marks("ab", [["1", ""], ["0", ""]])[0] == [("a",), None]
    assert columns.from_marks("abc", [["1", ""], ["0", ""], ["", ""]])[0] == [("a",), ()]


def test_minus_one_is_unsure_unless_it_is_the_only_way_to_say_no(tmp_path):
    write(tmp_path, "{id}.jpg")
    (tmp_path / "a.csv").write_text("Path,a,b\n0.jpg,1.0,-1.0\n1.jpg,-1.0,\n2.jpg,0.0,1.0\n3.jpg,,\n")
    data = open_data(tmp_path / "a.csv")
    rows = [(tuple(row), row.unsure) for row in data.splits["train"].labels]
    assert (data.task, rows) == ("multilabel", [((0,), (1,)), ((), (0,)), ((1,), ()), ((), ())])
    assert columns.from_marks("ab", [["1", "-1"], ["-1", "-1"]]) == ([("a",), ()], [(), ()])
    assert columns.from_names(["0", "1", "-1"], "none") == [("0",), ("1",), None]
    assert columns.from_names(["1", "-1"], "none") == [("1",), ("-1",)]
    arrays = open_data((np.zeros((2, 4, 4), np.uint8), np.array([[1, -1], [0, 1]])))
    assert (arrays.task, arrays.splits["train"].labels[0].unsure) == ("multilabel", (1,))


def test_classes_keep_the_order_of_their_columns(tmp_path):
    write(tmp_path, "{id}.jpg", [("a.csv", "image,z,a,m\n", "{id}.jpg,{hot}")])
    assert open_data(tmp_path).class_names == open_data(tmp_path / "a.csv").class_names == ("z", "a", "m")


@pytest.mark.parametrize(
    ("files", "row", "options", "classes"),
    [
        ("group{odd}/leaf{odd}{k}/{n}.jpg", "", {"class_level": 2}, "leaf00,leaf01,leaf02,leaf10,leaf11,leaf12"),
        ("{kind}/{c}_{k}/{n}.jpg", "", {}, "cat_0,dog_1,sea lion_2"),
        ("n0144076{k}/{n}.jpg", "", {}, "n01440760,n01440761,n01440762"),
        ("person{k}/{n}.jpg", "", {}, "person0,person1,person2"),
        (("mask/{id}.jpg", "no_mask/{k}.jpg"), "", {}, "mask,no_mask"),
        (("Mustang/{id}.jpg", "Mustang GT/{k}.jpg"), "", {}, "Mustang,Mustang GT"),
        (("{c}/{n}.jpg", "unlabeled/{id}.jpg"), "", {}, "cat,dog,sea lion"),
        ("a/{id}.jpg", "{id} {kind} 17{k}", {}, "pet 170,pet 171,wild 172"),
        ("a/{id}.jpg", "{id}.jpg {kind} {odd}", {"label_separator": "none"}, "pet 0,pet 1,wild 0,wild 1"),
        ("a/{id}.jpg", "{id}.jpg {kind} {odd}", {"label_columns": "2"}, "pet,wild"),
    ],
)
def test_class_names(tmp_path, files, row, options, classes):
    write(tmp_path, files, [("list.txt", "", row)] if row else [])
    assert open_data(tmp_path, DataOptions.of(options)).class_names == tuple(classes.split(","))
