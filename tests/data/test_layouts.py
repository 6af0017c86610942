import shutil
from pathlib import Path

import pytest

from keras_resnet import UserError
from keras_resnet.config.data import DataOptions
from keras_resnet.data.sources import open_data
from keras_resnet.data.splitting import check_classes
from tests.data.published import CLASSES, PHOTOS, expected, read, write, write_masks
from tests.helpers import picture

WITH_SPLITS = {
    "split folders": ("{s}/{c}/{n}.jpg",),
    "other names": ("{S}ing Set/{c}/{n}.jpg",),
    "joined names": ("{s}set/{c}/{n}.jpg",),
    "a prefix, twice": ("seg_{s}/seg_{s}/{c}/{n}.jpg",),
    "years": ("images/{s}2017/{c}/{n}.jpg",),
    "wrapped": ("download/pets/{s}/{c}/{n}.jpg",),
    "splits inside classes": ("{c}/{s}/{n}.jpg",),
    "a tree in each split": ("{s}/{kind}/{c}/{n}.jpg",),
    "images inside classes": (("train/{c}/images/{n}.jpg", "test/{c}/{n}.jpg"),),
    "file names": ("{s}/{c}_{n}.jpg",),
    "a list for one flat split": (
        ("train/{c}/{n}.jpg", "test/{id}.jpg"),
        [("test.csv", "ImageId,Class\n", "{id},{c}", "test")],
    ),
    "boxes in its list": (
        ("train/{c}/{n}.jpg", "test/images/{id}.jpg"),
        [("test/test_annotations.txt", "", "{id}.jpg\t{c}\t0\t{n}\t{id}\t9", "test")],
    ),
    "a list for each split": ("images/{id}.jpg", [("{s}.csv", "path,label\n", "images/{id}.jpg,{c}")]),
    "ids that start again": ("{s}/{own}.jpg", [("{s}_labels.csv", "id;breed\n", "{own};{c}")]),
    "one list over split folders": ("{s}/{id}.jpg", [("labels.csv", "file,label\n", "{id}.jpg,{c}")]),
    "a split column": ("all/{id}.jpg", [("metadata.csv", "file,label,split\n", "{id}.jpg,{c},{S}")]),
    "numbered text lists": ("{c}/{n}.jpg", [("{s}_list.txt", "", "./{c}/{n}.jpg {k}")]),
    "named text lists": ("img/my {id}.jpg", [("{s}.txt", "", "img/my {id}.jpg {c}")]),
    "lists without labels": ("images/{c}/{id}.jpg", [("meta/{s}.txt", "", "{c}/{id}")]),
    "0/1 lists inside splits": (
        "{s}/{id}.jpg",
        [("{s}/_classes.csv", "filename, cat, dog, sea lion\n", "{id}.jpg,{hot}")],
    ),
    "a split column by any title": ("all/{id}.jpg", [("a.csv", "file,label,data set\n", "{id}.jpg,{c},{s}")]),
    "a 0/1 split column": ("all/{id}.jpg", [("a.csv", "file,cat,dog,sea lion,is_test\n", "{id}.jpg,{hot},{held}")]),
    "paths from a folder above": (
        "{s}/patient{id}/study1/a.jpg",
        [("{s}.csv", "path,label\n", "v1/{s}/patient{id}/study1/a.jpg,{c}")],
    ),
    "a log": ("{s}/{c}/{id}.jpg", [("training_log.csv", "epoch,loss\n", "{id},0.{odd}")]),
}
WITHOUT_SPLITS = {
    "serial-numbered folders": ("{c}/OAS1_00{k}{odd}/{n}.jpg",),
    "a camera's folders": ("{c}/1{k}{odd}CANON/{n}.jpg",),
    "row numbers": ("a/{id}.jpg", [("a.csv", "id,name,label\n", "{back},{id}.jpg,{c}")]),
    "a few names": ("{c}/{id}.jpg", [("train_blurry.txt", "", "{c}/{id}.jpg", "test")]),
    "a name and its index": ("a/{id}.jpg", [("labels.csv", "", "{id}.jpg,{c},{k}")]),
    "a tree": ("{kind}/{c}/{n}.jpg",),
    "batches": ("{c}/day{odd}/{n}.jpg",),
    "dated batches": ("{c}/2026-0{k}-1{odd}/{n}.jpg",),
    "classes inside batches": ("batch_{odd}/{c}/{n}.jpg",),
    "patients": ("{c}/patient{k}{odd}/{n}.jpg",),
    "a class's own subfolder": (("{c}/{n}.jpg", "{c}/more {k}/{n}.jpg"),),
    "file names": ("{c}.{n}.jpg",),
    "copied file names": ("photos/{c} ({n}).jpg",),
    "labels after numbers": ("{id:04d}_{c}.jpg",),
    "ids without zeros": ("train/{id:04d}.jpg", [("labels.csv", "id,species\n", "{id},{c}")]),
    "folders that are parts": (
        "skin_part_{odd}/{id}.jpg",
        [("meta.csv", "image_id,dx,age\n", "{id},{c},{id}")],
        {"label_columns": "dx"},
    ),
    "parts": ("images_part_{odd}/{id}.jpg", [("meta.csv", "image_id,dx,age\n", "{id},{c},{id}")]),
    "unknown titles": ("x/{id}.jpg", [("a.csv", ",Bild,Tier\n", "{n},{id}.jpg,{c}")]),
    "a table of notes": ("{c}/{id}.jpg", [("notes.csv", "file,comment\n", "{id}.jpg,seen {id} times")]),
    "our own predictions": (
        "{c}/{id}.jpg",
        [("answers.csv", "file,label,index,score,error\n", "{c}/{id}.jpg,cat,0,1,")],
    ),
    "a licence": ("{c}/{id}.jpg", [("LICENSE.txt", "", "{c}/{id}.jpg CC-BY")]),
}


@pytest.mark.parametrize("layout", WITH_SPLITS)
def test_layouts_with_splits(tmp_path, layout):
    assert read(write(tmp_path, *WITH_SPLITS[layout])) == expected()


@pytest.mark.parametrize("layout", WITHOUT_SPLITS)
def test_layouts_without_splits(tmp_path, layout):
    files, lists, options = (*WITHOUT_SPLITS[layout], (), {})[:2] + (WITHOUT_SPLITS[layout][2:] or ({},))
    assert read(write(tmp_path, files, lists), **options) == expected("train")


@pytest.mark.parametrize(
    ("files", "header", "row", "options"),
    [
        ("train/{id:04d}.jpg", "id,species\n", "{id:04d},{c}", {}),
        ("{id}.jpg", "image,cat,dog,sea lion\n", "{id}.jpg,{hot}", {}),
        ("{c}/{n}.jpg", "id,label\n", "{n},{c}", {}),
        ("{c}/{n}.jpg", "", "{c}/{n}.jpg", {}),
        ("a/{id}.jpg", "id,age,animal,cat,dog,sea lion\n", "{id},{n},{c},{hot}", {"label_columns": "Animal"}),
        ("a/{id}.jpg", "id,age,cat,dog,sea lion\n", "{id},{n},{hot}", {"label_columns": "cat,dog,sea lion"}),
        ("a/{back}.jpg", ",shot,label\n", "{id},{back},{c}", {}),
        ("a/{id}.jpg", "id,shot,label\n", "{back},{id},{c}", {"image_column": "shot"}),
        ("a/{id}.jpg", "Image,Id\n", "{id}.jpg,{c}", {}),
        ("a/{id}.jpg", "file,group\n", "{id}.jpg,{c}", {}),
        ("a/{id}.jpg", "file,label,split\n", "{id}.jpg,{c},{k}", {"split_column": "none"}),
        ("{c}/a{id}.jpg", "", "{id}\t{c}/a{id}.jpg", {}),
        ("a/{id}.jpg", "id,shot,label\n", "{n},{id},{c}", {"image_column": "shot"}),
    ],
)
def test_a_list_given_as_data(tmp_path, files, header, row, options):
    assert read(write(tmp_path, files, [("list.csv", header, row)]) / "list.csv", **options) == expected("train")


@pytest.mark.parametrize(
    ("files", "lists", "message"),
    [
        ("hospital_{S}ed/{c}/{n}.jpg", [], "--class-level 1 for the first, 2 for the second"),
        ("{c}/{S}ed indoors/{n}.jpg", [], "--class-level 1 for the first, 2 for the second"),
        ("{c}/v_g0{k}_c0{odd}/{n}00X/{n}.jpg", [], "--class-level 1 for the first, 3 for"),
        ("{kind}/n0144076{k}/{n}.jpg", [], "--class-level 1 for"),
        ("{c}/{id}.jpg", [("info.csv", "file,finding\n", "{id}.jpg,kind{odd}")], "--label-columns finding .* --class"),
        ("{c}/{id}.jpg", [("corrections.csv", "file,label\n", "{id}.jpg,dog", "test")], "different classes"),
        ("a/{id}.jpg", [("a.csv", "file,class,defect\n", "{id}.jpg,{c},{odd}")], "one of class, defect"),
        ("a/{id}.jpg", [("a.csv", "file,label,category\n", "{id}.jpg,{odd},{c}")], "one of label, category"),
        ("a/{id}.jpg", [("labels.csv", "", "a/{id}.jpg  0.{odd}  {kind}")], "one of 2, 3"),
        ("a/{id}.jpg", [("a.csv", "file,label\n", "{id}.jpg,{id}00")], "--task classify if they are 12 classes"),
        ("roses/{c}_{n}.jpg", [], "may all be of one class"),
        ("train/roses/{c}_{n}.jpg", [], "may all be of one class"),
        (("red_{id}.jpg", "images ({id}).jpg"), [], "may all be of one class"),
        (("IMG_{id:04}.jpg", "DSC_{id:04}.jpg"), [], "may all be of one class"),
        ("{c}_{n}.jpg", [("{c}_{n}.txt", "", "Car 0.00 0 -1.58 587 173 614 200")], r"cat_0.txt .* can't be read"),
        (
            "{c}/{n}.jpg",
            [("ann/{c}/{n}.jpg.json", "", '"objects": []')],
            r"0.jpg.json .* can't be read.*--task classify",
        ),
        ("{c}/{id}.jpg", [("annotations.xml", "<annotations>", '<image name="{id}.jpg">')], "annotations.xml"),
        ("{c}.{id}.jpg", [("metadata.jsonl", "", '"file_name": "{c}.{id}.jpg"')], "metadata.jsonl"),
        ("farm{odd}/{c}/{n}.jpg", [], "--class-level 1 for the first, 2 for the second"),
        ("{kind}/{c}/{n}.jpg", [("labels.csv", "path,label\n", "{kind}/{c}/{n}.jpg,{odd}")], "--class-level 1 to use"),
        ("1025{odd}/{k}/{n}.jpg", [], "--class-level 1 for"),
        (("color/{c}/{n}.jpg", "grayscale/{c}/{n}.jpg"), [], "--class-level 1 for"),
        ("{c}/character0{odd}/{n}.jpg", [], "--class-level 1 for"),
        ("{c}/s{id}/{n}.jpg", [], "--class-level 1 for"),
        ("{c}/patient{id}/{S}ed indoors/{n}.jpg", [], "--class-level 1 for the first, 3 for"),
        ("fold{odd}/{s}/{c}/{n}.jpg", [], "Give one of them as DATA"),
        ("a/{id}.jpg", [("a.csv", "id,shot,label\n", "{back},{id},{c}")], "--image-column with one"),
        ("a/{id}.jpg", [("a.csv", "file,label,partition\n", "{id}.jpg,{c},{k}")], "--split-column partition"),
        ("a/{id}.jpg", [("a.txt", "", "{id}.jpg {kind} {odd}")], "--label-separator none .* --label-columns 2"),
        ("img/{id}.jpg", [("a.csv", "file,text\n", "{id}.jpg,photo {id} of mine")], "--label-columns"),
        ("IMG_{id}.jpg", [], "Nothing in"),
        ("a/{id}.jpg", [("labels.csv", "id,age,animal\n", "{id},{n},{c}")], "--label-columns with one of age, animal"),
    ],
)
def test_two_readings_name_the_flag_that_decides(tmp_path, files, lists, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, files, lists))


def test_the_class_level_or_a_models_classes_decide_a_tree(tmp_path):
    write(tmp_path, "farm{odd}/{c}/{n}.jpg")
    assert read(tmp_path, class_level=2) == expected("train")
    assert open_data(tmp_path, DataOptions(class_level=(1, 2))).class_names[:2] == ("farm0/cat", "farm0/dog")
    assert open_data(tmp_path, classes=["farm0", "farm1"]).class_names == ("farm0", "farm1")


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("{c}/images/{n}.jpg", "{c}/masks/{n}.png"),
        ("{c}/{n}.jpg", "{c}/{n}_mask.png"),
        ("{c}/{c}/{n}.jpg", "{c}/{c} GT/{n}.png"),
        ("images/{c}/{n}.jpg", "masks/{c}/{n}.png"),
    ],
)
def test_masks_beside_class_folders_are_asked_about(tmp_path, photos, masks):
    write_masks(write(tmp_path, photos), masks)
    with pytest.raises(UserError, match=r"are masks, such as .*segmentation.*--task classify"):
        open_data(tmp_path)
    assert read(tmp_path, task="classify") == expected("train")
    assert len(open_data(tmp_path, DataOptions(task="classify")).left_out) == len(PHOTOS)
    assert open_data(tmp_path, classes=CLASSES, task="classify").class_names == CLASSES


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("{id}.jpg", "{id}.png"),
        ("{s}/{c}_{n}.jpg", "{s}annot/{c}_{n}.png"),
        ("images/img{id}.jpg", "labels/seg{id}.jpg"),
        ("left8bit/{s}/{c}/{c}_{id}_left8bit.jpg", "gtFine/train/x/{id}_gtFine_ids.png"),
    ],
)
def test_masks_are_never_trained_on_as_photos(tmp_path, photos, masks):
    with pytest.raises(UserError, match="are masks"):
        open_data(write_masks(write(tmp_path, photos), masks))


def test_the_task_and_the_columns_settle_what_was_asked(tmp_path):
    write(tmp_path / "names", "roses/{c}_{n}.jpg")
    assert read(tmp_path / "names", task="classify") == expected("train")
    rows = [("a.csv", "file,class,defect,patient\n", "{id}.jpg,{odd},{c},p{n}")]
    root = write(tmp_path / "list", "{c}/{id}.jpg", rows)
    for options in {}, {"label_columns": "defect"}, {"label_columns": "none"}, {"class_level": 1}:
        assert read(root, **options) == expected("train")
        assert len(set(open_data(root, DataOptions.of(options)).splits["train"].groups)) == 4
    assert open_data(root / "a.csv", classes=CLASSES).class_names == CLASSES
    assert open_data(root, DataOptions(task="multilabel")).task == "multilabel"
    with pytest.raises(UserError, match="the task detect needs boxes"):
        open_data(root, DataOptions(task="detect"))


def test_rows_add_labels_to_their_image_where_the_task_says_so(tmp_path):
    write(tmp_path, "{id}.jpg", [("a.csv", "file,label\n", "{id}.jpg,{c}\n{id}.jpg,{kind}")])
    with pytest.raises(UserError, match="--task multilabel"):
        open_data(tmp_path)
    data = open_data(tmp_path, DataOptions(task="multilabel"))
    assert [data.class_names[n] for n in data.splits["train"].labels[0]] == ["cat", "pet"]


def test_a_copy_of_the_set_counts_once_and_single_copies_stay(tmp_path):
    root = write(write(tmp_path, "{s}/{c}/{n}.jpg"), "again/{s}/{c}/{n}.jpg")
    assert read(root) == expected()
    assert "again/ repeats" in open_data(root).notes[1]
    shutil.rmtree(root / "again")
    shutil.copy(root / "train/cat/0.jpg", root / "train/cat/0 (1).jpg")
    assert len(read(root)) == len(PHOTOS) + 1


@pytest.mark.parametrize("data", [".", "a.csv"])
def test_an_id_may_name_identical_twins(tmp_path, data):
    write(tmp_path, "Skin_images_part_{odd}/{id}.jpg", [("a.csv", "image_id,dx,age\n", "{id},{c},{id}")])
    assert read(write(tmp_path, "skin_images_part_{odd}/{id}.jpg") / data) == expected("train")


@pytest.mark.parametrize("options", [{}, {"label_columns": "label"}])
@pytest.mark.parametrize(
    "other",
    [
        ("test.csv", "id,site\n", "{id},5{k}"),
        ("test.csv", "id,site,age\n", "{id},5{k},4{id}"),
        ("sample.csv", "id,label\n", "{id},cat"),
    ],
)
def test_test_labels_are_never_invented(tmp_path, other, options):
    write(tmp_path, "{s}/{id}.jpg", [("train.csv", "id,site,label\n", "{id},{odd},{c}", "train"), (*other, "test")])
    assert read(tmp_path, **options) == expected(None)


def test_eval_beside_validation_is_the_test_split(tmp_path):
    write(tmp_path, ("training/{c}/{n}.jpg", "evaluation/{c}/{n}.jpg"))
    shutil.copytree(tmp_path / "training", tmp_path / "validation")
    assert [row for row in read(tmp_path) if row[1] != "val"] == expected()


def test_the_first_of_several_ways_to_split_is_used(tmp_path):
    write(tmp_path, "{c}/{id}.jpg", [("{s}1.txt", "", "{c}/{id}.jpg")])
    for copy, original in ("train2", "test1"), ("test2", "train1"):
        shutil.copy(tmp_path / f"{original}.txt", tmp_path / f"{copy}.txt")
    assert read(tmp_path) == expected()


@pytest.mark.parametrize(
    ("files", "lists"),
    [
        ("{c}/OAS1_00{k}{odd}/{n}.jpg", []),
        ("a/patient{k}{odd}/{n}.jpg", [("a.csv", "path,label\n", "a/patient{k}{odd}/{n}.jpg,{c}")]),
        ("{id}.jpg", [("a.csv", "path,label,case_id\n", "{id}.jpg,{c},{k}{odd}")]),
        ("{id}.jpg", [("a.csv", "image,sender_id,label,kids\n", "{id},{k}{odd},{c},{held}")]),
    ],
)
def test_groups_are_found(tmp_path, files, lists):
    write(tmp_path, files, lists)
    for options, count in (None, 6), (DataOptions(group_column="none"), 1):
        assert len(set(open_data(tmp_path, options).splits["train"].groups)) == count


def test_a_lock_or_a_broken_link_hides_nothing(tmp_path):
    (write(tmp_path, "{c}/{n}.jpg") / "cat/.lock").touch()
    (tmp_path / "notes.txt").symlink_to("gone.txt")
    assert read(tmp_path) == expected("train")


def test_runs_links_and_unlabelled_images_are_no_classes(tmp_path):
    root = write(tmp_path / "pets", "{c}/{n}.jpg")
    for name in "runs/first/curves.png", "runs/search/best/curves.png", "cover.jpg":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture().save(root / name)
    for name in "runs/first/run.json", "runs/search/search.json", "docs/notes.md":
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("{}")
    for link, target in ("dog/all", ".."), ("dog/above", "../.."), ("dog/cats", "../cat"), ("alias", "dog"):
        (root / link).symlink_to(target)
    assert read(root) == expected("train")


def test_a_test_folder_without_labels_is_named_and_left_out(tmp_path):
    write(
        tmp_path, ("train/{c}.{n}.jpg", "test1/{id}.jpg"), [("sample_submission.csv", "id,label\n", "{id},0", "test")]
    )
    assert read(tmp_path) == expected(None)
    assert list(open_data(tmp_path).left_out) == ["test1/"]


@pytest.mark.parametrize("content", [b"", b"II*\0 raw"])
def test_a_class_with_no_readable_image_stops_training(tmp_path, content):
    for path in write(tmp_path, "{c}/{n}.jpg").glob("dog/*"):
        path.write_bytes(content)
    with pytest.raises(UserError, match="No image of 'dog' can be read"):
        check_classes(open_data(tmp_path))


LEAVES = Path(__file__).parents[3] / "shared/data/leaves"


@pytest.mark.skipif(not LEAVES.exists(), reason="needs the coffee leaves")
def test_a_published_list_with_bare_ids():
    data = open_data(LEAVES / "train.csv", DataOptions(label_columns=("predominant_stress",)))
    assert (len(data.splits["train"]), data.class_names[:2], data.left_out) == (450, ("0", "1"), {})
