"""The image-text reader reads what it is given, or names it. It never falls back on a guess in silence."""

import json
import random
from pathlib import Path

import pytest

from samestep.cli import main
from samestep.readers.image_text.options import ImagePairOptions
from samestep.readers.image_text.reader import load_splits
from samestep.utils.errors import UserError
from tests.readers.formats import load, picture, write, write_csv, write_jsonl, write_tar

A, B, C = map(picture, range(3))
CLASSES = {"cat/1.jpg": A, "dog/2.jpg": B}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(files):
    for name, data in files.items():
        write(Path("data", name), data if isinstance(data, str | bytes) else json.dumps(data))
    return "data"


def read(source, **options):
    splits = load(source, **options)
    assert not splits.all_bad
    return [(each.text, each.image.read_bytes()) for examples in splits.as_read.values() for each in examples]


@pytest.mark.parametrize(
    "files",
    [
        {"in/list.txt": "p1\t a mug, red\n", "in/images/p1.jpg": A, "out/list.txt": "p2\ta lamp", "out/p2.png": B},
        CLASSES | {"pairs.tsv": "a mug, red\tcat/1.jpg\na lamp\tdog/2.jpg"},
        CLASSES | {"pairs.csv": 'Photos of May\n7,cat/1.jpg,"a mug, red"\n8,dog/2.jpg,a lamp'},
        CLASSES | {"pairs.csv": "cat/1.jpg,a mug, red\ndog/2.jpg,a lamp"},
        CLASSES | {"meta/pairs.txt": "../cat/1.jpg a mug, red\n../dog/2.jpg a lamp"},
        CLASSES | {"cat/1.json": {"caption": "a mug, red"}, "dog/2.jpg.json": {"caption": "a lamp"}},
        CLASSES | {"t.csv": 'image,text\n1.jpg,"a mug, red"\n2.jpg,a lamp'},
        CLASSES | {"t.csv": 'image,text\nC:\\Users\\me\\cat\\1.jpg,"a mug, red"\n/srv/2.JPG,a lamp'},
        CLASSES | {"t.csv": 'link,text\nhttps://cdn.example/1.jpg?v=3,"a mug, red"\nhttps://cdn.example/2.jpg,a lamp'},
        {
            "im/0/0041.jpg": A,
            "im/1/0152.png": B,
            "t.json": [{"no": 41, "text": "a mug, red"}, {"no": 152, "text": "a lamp"}],
        },
        {
            "raw/1.jpg": A,
            "raw/2.jpg": B,
            "masks/1.jpg": C,
            "masks/2.jpg": C,
            "t.tsv": "file\ttext\n1.jpg\ta mug, red\n2.jpg\ta lamp",
        },
    ],
)
def test_captions_come_before_the_names_of_folders_wherever_they_and_their_images_lie(files):
    assert read(folder(files)) == [("a mug, red", A), ("a lamp", B)]


def test_an_image_that_could_be_either_of_two_is_asked_about_and_another_split_s_is_never_taken():
    folder({"a/1.jpg": A, "b/1.jpg": B, "b/2.jpg": C, "train/3.jpg": C})
    splits = load(write(Path("data/t.csv"), "image,text\n1.jpg,x\n2.jpg,y\nval/3.jpg,z"))
    assert [each.text for each in splits.train] == ["y"]
    assert "1.jpg could mean a/1.jpg or b/1.jpg" in splits.all_bad[0].reason
    assert "val/3.jpg is missing" in splits.all_bad[1].reason
    with pytest.raises(UserError, match=r"x/2\.jpg and y/2\.jpg do not exist"):
        load(write(Path("data/t.csv"), "image,text\nx/2.jpg,x\ny/2.jpg,y"))


def test_the_advice_for_a_list_with_several_texts_works():
    folder(CLASSES | {"t.tsv": "Who?\tcat/1.jpg\tTom\nWhich?\tdog/2.jpg\tRex"})
    with pytest.raises(UserError, match=r"--text_column 3, or add a first line such as 'NAME1\\tfile_name\\tNAME3'"):
        load("data/t.tsv")
    assert read("data/t.tsv", text_column="3") == [("Tom", A), ("Rex", B)]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("cat/1.json", {"shapes": []}, r"cat/1\.json \(LabelMe's JSON, whose boxes `train vlm` reads\)"),
        ("via.json", {"1": {"regions": [{"shape_attributes": {}}]}}, "VGG's Image Annotator"),
        ("ann/labels.mat", b"MATLAB", r"labels\.mat \(MATLAB's format\)"),
        ("notes.ods", b"PK", r"Save it as \.xlsx or CSV"),
        ("license_plates.csv", "item,words\n9,x", r"plates\.csv has no caption column .* add --folder_classes"),
    ],
)
def test_folder_names_become_texts_only_if_no_annotation_is_left_unread(name, content, named):
    folder({f"train/{each}": data for each, data in CLASSES.items()} | {"README.txt": "x", "licenses/a.txt": "x"})
    assert read("data") == [("cat", A), ("dog", B)]
    folder({f"train/{name}" if name.startswith("cat") else name: content})
    with pytest.raises(UserError, match=named):
        load("data")
    assert read("data", folder_classes=True) == [("cat", A), ("dog", B)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/1.jpg": A, "masks/1.png": B}, "such as masks, and no captions"),
        ({"0/1.jpg": A, "1/2.jpg": B}, r"bare class numbers or ids \(0, 1\)"),
        ({"n01440764/1.jpg": A, "n02102040/2.jpg": B}, "bare class numbers or ids"),
        ({"100CANON/1.jpg": A, "101CANON/2.jpg": B}, "bare class numbers or ids"),
        (CLASSES | {"t.csv": "image,label\ncat/1.jpg,0\ndog/2.jpg,1"}, "bare class numbers"),
        ({"1/1.jpg": A, "2/2.jpg": B, "classes.txt": "cat\ndog"}, "has the class 2, which data/classes.txt does not"),
        ({"1.jpg": A, "1.txt": "Car 0.00 0 -1.58 587 173 614 200 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5"}, "KITTI's labels"),
        ({"1.jpg": A, "1.txt": "377,117,463,117,465,130,378,130,Genaxis"}, "lines of coordinates"),
        (
            CLASSES | {"train.csv": "image,note\ncat/1.jpg,a", "test.csv": "image,text\ndog/2.jpg,b"},
            "no caption column",
        ),
        ({"train.tfrecord": b"\0\1"}, r"train\.tfrecord \(TFRecord\)"),
        (
            {"1.jpg": A, "t.jsonl": {"image": "1.jpg", "prompt": "Who is it?", "gold": "Tom"}},
            "has questions in 'prompt'",
        ),
    ],
)
def test_what_is_no_caption_stops_the_run_by_name(files, message):
    with pytest.raises(UserError, match=message):
        load(folder(files), class_template="a photo of a {}")


@pytest.mark.parametrize(
    ("keys", "name", "content"),
    [
        (("0", "1"), "classnames.txt", "tea_pot\nlamp\n"),
        (("01", "02"), "classes.txt", "2 lamp\n1 tea pot\n"),
        (("n01440764", "n02102040"), "words.txt", "n01440764\ttea pot, kettle\nn02102040\tlamp\n"),
        (("3", "7"), "cat_to_name.json", {"3": "tea pot", "7": "lamp"}),
    ],
)
def test_numbered_classes_get_their_names_from_the_file_beside_them(keys, name, content):
    folder({f"{keys[0]}/1.jpg": A, f"{keys[1]}/2.jpg": B, name: content})
    assert read("data", class_template="a {}.") == [("a tea pot.", A), ("a lamp.", B)]
    assert read("data", bare_labels=True) == [(keys[0], A), (keys[1], B)]


def test_tiny_imagenet_s_folders_and_its_list_for_validation_give_the_same_names():
    files = {"train/n01440764/images/1.jpg": A, "train/n02102040/images/2.jpg": B, "val/images/3.jpg": C}
    lists = {
        "train/n01440764/boxes.txt": "1.jpg\t0\t1\t9\t9",
        "val/val_annotations.txt": "3.jpg\tn02102040\t0\t1\t9\t9",
    }
    folder(files | lists | {"words.txt": "n01440764\ttench\nn02102040\tspringer"})
    assert read("data", folder_classes=True) == [("tench", A), ("springer", B), ("springer", C)]


def test_a_stream_s_class_numbers_are_named_or_refused_too():
    write_tar(Path("data/train/0.tar"), [("a.jpg", A), ("a.cls", b"1"), ("b.jpg", B), ("b.cls", b"0")])
    with pytest.raises(UserError, match="bare class numbers"):
        load("data/train/0.tar", streaming=True)
    folder({"classnames.txt": "mug\nlamp"})
    assert read("data") == [("lamp", A), ("mug", B)]
    assert {each.text for each in load("data/train/0.tar", streaming=True).train.sample(2)} == {"lamp", "mug"}


def test_a_file_name_is_no_caption():
    rows = [("image", "title"), ("IMG_0012.jpg", "IMG_0012"), ("a.jpg", "holiday.JPG"), ("cat.jpg", "cat")]
    folder({"IMG_0012.jpg": A, "a.jpg": B, "cat.jpg": C})
    splits = load(write_csv(Path("data/t.csv"), rows))
    assert list(splits.train.texts()) == ["cat"]
    assert ["has the file name" in each.reason for each in splits.all_bad] == [True, True]
    assert len(read("data/t.csv", bare_labels=True)) == 3


def test_inspect_says_no_problems_only_if_nothing_was_left(capsys):
    def inspected(files):
        main(["inspect", "contrastive", folder(files), "--val_fraction", "0"])
        return capsys.readouterr().out

    clean = {"1.jpg": A, "metadata.csv": "id,file_name,text\n1,1.jpg,a mug", "README.md": "x"}
    assert inspected(clean).endswith("No problems.\n")
    assert "Not used: in data, more/2.jpg.\nNothing would stop" in inspected({"more/2.jpg": B})
    assert "warning: data has more images and annotations, which are not read" in inspected({"more/t.xml": "<a/>"})
    assert "Not used: the column colour; in data" in inspected({"metadata.csv": "file,text,colour\n1.jpg,a mug,red"})


@pytest.mark.parametrize("order", ["shuffled", "by type", "sorted"])
@pytest.mark.parametrize("count", [3, 40])
def test_a_shard_s_members_may_come_in_any_order(order, count):
    members = [
        (f"{number:02}.{suffix}", data)
        for number in range(count)
        for suffix, data in (("json", b'{"id": 1}'), ("jpg", picture(number)), ("txt", b"text %d" % number))
    ]
    if order == "shuffled":
        random.Random(count).shuffle(members)
    members = [*members[::3], *members[1::3], *members[2::3]] if order == "by type" else members
    found = read(write_tar(Path("a.tar"), members))
    assert sorted(found) == sorted((f"text {number}", picture(number)) for number in range(count))


@pytest.mark.parametrize(
    "rows",
    [
        [
            ("Handle", "Title", "Image Src"),
            ("mug", "A mug", "1.jpg"),
            ("mug", "", ""),
            ("mug", "", "2.jpg"),
            ("lamp", "A lamp", "3.jpg"),
        ],
        [
            ("SKU", "Name", "Parent", "Images"),
            ("m", "A mug", "", "1.jpg, 2.jpg"),
            ("m-s", "A mug - S", "m", ""),
            ("l", "A lamp", "", "3.jpg"),
        ],
        [("TITLE", "IMAGE1", "IMAGE2", "SKU"), ("A mug", "1.jpg", "2.jpg", ""), ("A lamp", "3.jpg", "", "")],
        [
            ("sku", "description", "base_image", "additional_images"),
            ("m", "<p>A <b>mug</b></p>", "/m/1.jpg", "/m/2.jpg"),
            ("l", "A lamp", "/l/3.jpg", ""),
        ],
    ],
    ids=["Shopify", "WooCommerce", "Etsy", "Magento"],
)
def test_each_photo_of_a_shop_s_product_gets_its_text(rows):
    folder({"1.jpg": A, "2.jpg": B, "3.jpg": C})
    assert read(write_csv(Path("data/export.csv"), rows)) == [("A mug", A), ("A mug", B), ("A lamp", C)]


def test_ids_that_differ_for_each_image_raise_no_warning_wherever_the_images_lie():
    folder({f"all/{number}.jpg": picture(number) for number in range(6)})
    write_jsonl(Path("data/t.jsonl"), ({"image": f"{n}.jpg", "imgid": n, "text": f"text {n}"} for n in range(6)))
    assert not load_splits(ImagePairOptions(train_data=("data",), val_fraction=0)).warnings
