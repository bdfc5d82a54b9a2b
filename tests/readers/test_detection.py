"""The same boxes, laid out as each tool exports them."""

import json
import re

import pytest
from PIL import ExifTags, Image, ImageOps

from samestep.readers.image_text.detection.records import boxes_of
from samestep.utils.errors import UserError
from tests.readers.formats import load

SIZE = (40, 20)
# Left, top, right and bottom, in pixels from 0.
OBJECTS = {
    "train": {"a": [("cat", 4, 2, 20, 10), ("no", 10, 5, 40, 20)], "b": []},
    "val": {"c": [("cat", 0, 0, 8, 5)]},
    "test": {"d": [("no", 30, 10, 36, 15)]},
}
CLASSES = ["cat", "no"]
VALID = {"train": "train", "val": "valid", "test": "test"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))


def image(path, size=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (ord(path.stem[0]) * 50 % 256, 0, 0)).save(path)


def coco(images, size=SIZE):
    objects = [(number, each) for number, own in enumerate(images.values()) for each in own]
    return {
        "categories": [
            {"id": 0, "name": "things", "supercategory": "none"},
            *({"id": 7 + number, "name": name, "supercategory": "things"} for number, name in enumerate(CLASSES)),
        ],
        "images": [
            {"id": number, "file_name": f"{name}.png", "width": size[0], "height": size[1]}
            for number, name in enumerate(images)
        ],
        "annotations": [
            {"image_id": number, "category_id": 7 + CLASSES.index(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for number, (label, x0, y0, x1, y1) in objects
        ],
    }


def yolo(objects):
    return "".join(
        f"{CLASSES.index(label)} {(x0 + x1) / 80} {(y0 + y1) / 40} {(x1 - x0) / 40} {(y1 - y0) / 20}\n"
        for label, x0, y0, x1, y1 in objects
    )


def voc(objects, first=1, more=""):
    listed = "".join(
        f"<object><name>{label}</name>{more}<bndbox><xmin>{x0 + first}</xmin><ymin>{y0 + first}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for label, x0, y0, x1, y1 in objects
    )
    size = "<size><width>40</width><height>20</height></size>"
    return f"<annotation><filename>renamed.png</filename>{size}{listed}</annotation>"


def export(root, images, labels, text):
    """`images` and `labels` are paths with {split}, {valid} and {name} in them."""
    for split, own in OBJECTS.items():
        for name, objects in own.items():
            names = {"split": split, "valid": VALID[split], "name": name}
            image(root / images.format(**names))
            write(root / labels.format(**names), text(own if text is coco else objects))


def lists(root, path, line):
    for split, own in OBJECTS.items():
        write(root / path.format(split), "".join(f"{line.format(split=split, name=name)}\n" for name in own))


def roboflow_coco(root):
    export(root, "{valid}/{name}.png", "{valid}/_annotations.coco.json", coco)
    write(root / "README.roboflow.txt", "Exported, with 4 images\n")


def coco_2017(root):
    export(root, "{split}2017/{name}.png", "annotations/instances_{split}2017.json", coco)
    write(root / "annotations/person_keypoints_train2017.json", coco({"a": [("cat", 1, 1, 2, 2)]}))


def cvat_coco(root):
    export(root, "images/{split}/{name}.png", "annotations/instances_{split}.json", coco)


def ultralytics(root):
    export(root, "images/{split}/{name}.png", "labels/{split}/{name}.txt", yolo)
    (root / "labels/train/b.txt").unlink()
    paths = "path: ../datasets/gone\ntrain: images/train\nval: [images/val]\ntest: images/test\n"
    write(root / "data.yaml", f"{paths}names:\n  0: cat\n  1: no\n")


def roboflow_yolo(root):
    export(root, "{valid}/images/{name}.png", "{valid}/labels/{name}.txt", yolo)
    image(root.parent / "train/images/z.png")
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", f"{paths}nc: 2\nnames: ['cat', 'no']\n")


def cvat_yolo(root):
    export(root, "obj_{split}_data/{name}.png", "obj_{split}_data/{name}.txt", yolo)
    lists(root, "{}.txt", "data/obj_{split}_data/{name}.png")
    write(root / "obj.names", "cat\nno\n")


def pascal(root):
    export(root, "VOC2007/JPEGImages/{name}.png", "VOC2007/Annotations/{name}.xml", voc)
    lists(root, "VOC2007/ImageSets/Main/{}.txt", "{name}")
    (root / "VOC2007/ImageSets/Main/train.txt").unlink()
    write(root / "VOC2007/ImageSets/Main/trainval.txt", "a\nb\nc\n")
    write(root / "VOC2007/ImageSets/Main/cat_train.txt", "a 1\nb -1\n")
    image(root / "VOC2007/SegmentationClass/a.png", (3, 3))


def cvat_voc(root):
    export(root, "JPEGImages/{name}.png", "Annotations/{name}.xml", lambda objects: voc(objects, first=0))
    lists(root, "ImageSets/Main/{}.txt", "{name}")


def roboflow_voc(root):
    export(root, "{valid}/{name}.png", "{valid}/{name}.xml", voc)


def read(*sources, **options):
    return load(*sources, prompts=True, val_fraction=0.0, **options)


def found(examples, size=SIZE):
    return {
        example.image.name.rpartition("/")[2][0]: [(box.label, *box.pixels(size)) for box in boxes_of(example)]
        for example in examples
    }


@pytest.mark.parametrize(
    "layout",
    [roboflow_coco, coco_2017, cvat_coco, ultralytics, roboflow_yolo, cvat_yolo, pascal, cvat_voc, roboflow_voc],
)
def test_every_export_gives_the_same_boxes_and_splits(tmp_path, layout):
    layout(tmp_path / "set")
    splits = read(tmp_path / "set")
    assert {name: found(examples) for name, examples in splits.parts.items()} == OBJECTS
    assert set(splits.train.prompts()) == {"detect cat ; no"}
    assert not splits.warnings and not splits.all_bad


@pytest.mark.parametrize(
    ("layout", "source"),
    [
        (coco_2017, "annotations/instances_val2017.json"),
        (roboflow_coco, "valid"),
        (ultralytics, "images/val"),
        (roboflow_yolo, "valid"),
        (cvat_voc, "ImageSets/Main/val.txt"),
    ],
)
def test_one_split_can_be_named(tmp_path, layout, source):
    layout(tmp_path / "set")
    assert found(read(tmp_path / "set" / source).train) == OBJECTS["val"]


def test_captions_beside_boxes_are_still_the_data(tmp_path):
    coco_2017(tmp_path)
    captions = coco({"a": []}) | {"annotations": [{"image_id": 0, "caption": "A cat"}]}
    write(tmp_path / "annotations/captions_train2017.json", captions)
    assert list(read(tmp_path).train.texts()) == ["A cat"]


def test_crowds_polygons_and_faulty_boxes_are_honoured_or_named(tmp_path):
    image(tmp_path / "a.png")
    document = coco({"a": [("cat", 0, 0, 8, 8), ("cat", 5, 5, 5, 9), ("no", 30, 10, 50, 20), ("no", 0, 0, 1, 1)]})
    document["annotations"][0]["iscrowd"] = 1
    document["annotations"][3] |= {"bbox": [], "segmentation": [[2, 3, 12, 4, 6, 9]]}
    write(tmp_path / "boxes.json", document)
    splits = read(tmp_path)
    assert found(splits.train) == {"a": [("cat", 0, 0, 8, 8), ("no", 30, 10, 40, 20), ("no", 2, 3, 12, 9)]}
    assert [box.mark for box in boxes_of(splits.train[0])] == ["crowd", "", ""]
    assert re.search(r"polygons.*: 1; crowd boxes.*: 1", splits.notes[0])
    assert re.search(r"no area.*: 1 \(the first: a.png\).*clipped: 1", splits.warnings[0])


def test_a_difficult_box_is_marked_and_a_part_is_no_box(tmp_path):
    image(tmp_path / "a.png")
    part = "<part><name>head</name><bndbox><xmin>6</xmin><ymin>6</ymin><xmax>7</xmax><ymax>7</ymax></bndbox></part>"
    write(tmp_path / "a.xml", voc([("cat", 4, 2, 20, 10)], more=f"<difficult>1</difficult>{part}"))
    assert [box[:6] for box in boxes_of(read(tmp_path).train[0])] == [(0.1, 0.1, 0.5, 0.5, "cat", "difficult")]


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("0 0.1 0.1 0.5 0.2 0.3 0.5", ""),
        ("0 0.3 0.3 0.4 0.4 0.93", ""),
        ("0 0.3 0.3 0.4 0.4 0.9 0.9 2 0.8 0.8 2", "kpt_shape: [2, 3]"),
    ],
)
def test_yolo_polygons_confidences_and_keypoints_give_their_box(tmp_path, line, config):
    image(tmp_path / "images/a.png")
    write(tmp_path / "labels/a.txt", line)
    write(tmp_path / "data.yaml", f"train: images\nnames: [cat]\n{config}")
    assert found(read(tmp_path / "data.yaml").train) == {"a": [("cat", 4, 2, 20, 10)]}


@pytest.mark.parametrize("turn", [5, 6, 7, 8])
@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_box_stays_on_its_object_under_exif_rotation(tmp_path, turn, upright, format):
    stored = Image.new("RGB", SIZE)
    stored.paste("white", (4, 2, 20, 8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    stored.save(tmp_path / "a.png", format, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    annotated = shown if upright else stored
    write(tmp_path / "boxes.json", coco({"a": [("cat", *annotated.getbbox())]}, annotated.size))
    assert found(read(tmp_path).train, shown.size) == {"a": [("cat", *shown.getbbox())]}


def test_an_image_of_another_size_is_scaled_or_left_out(tmp_path):
    image(tmp_path / "a.png", (80, 40))
    image(tmp_path / "b.png", (30, 30))
    write(tmp_path / "boxes.json", coco({"a": [("cat", 4, 2, 20, 10)], "b": []}))
    splits = read(tmp_path)
    assert found(splits.train, (80, 40)) == {"a": [("cat", 8, 4, 40, 20)]}
    assert "boxes are scaled" in splits.warnings[0]
    assert splits.all_bad[0].reason == "b.png is annotated as 40 x 20 pixels, and has 30 x 30"


@pytest.mark.parametrize(
    ("layout", "name", "text", "reason"),
    [
        (ultralytics, "labels/train/a.txt", "2 0.5 0.5 0.1 0.1", "the class 2, which is not among the 2 names"),
        (ultralytics, "labels/train/a.txt", "0 12 5 8 8", "12 where a fraction"),
        (ultralytics, "labels/train/a.txt", "0 0.5 nan 0.1 0.1", "'nan' where a number belongs"),
        (cvat_voc, "Annotations/a.xml", "<annotation><object>", "is not valid XML"),
        (cvat_voc, "ImageSets/Main/train.txt", "b\ngone", "has no XML file"),
    ],
)
def test_a_faulty_annotation_costs_its_image_and_is_named(tmp_path, layout, name, text, reason):
    layout(tmp_path)
    read(tmp_path)  # which fills the cache
    write(tmp_path / name, text)
    splits = read(tmp_path)
    assert found(splits.train) == {"b": []}
    assert [reason in bad.reason for bad in splits.all_bad] == [True]


def test_a_split_that_data_yaml_names_must_exist(tmp_path):
    ultralytics(tmp_path)
    write(tmp_path / "data.yaml", "train: images/train\nval: valid/images\nnames: [cat, no]")
    with pytest.raises(UserError, match="names valid/images under 'val', which does not exist"):
        read(tmp_path)


@pytest.mark.parametrize("text", ["", '{"images": [{"id"'])
def test_a_coco_file_that_is_cut_off_is_not_passed_over(tmp_path, text):
    roboflow_coco(tmp_path)
    write(tmp_path / "valid/_annotations.coco.json", text)
    with pytest.raises(UserError, match=r"valid/_annotations.coco.json.* is (empty|not valid JSON)"):
        read(tmp_path)
