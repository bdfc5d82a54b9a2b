"""Boxes as labelling tools save them, on the image that the annotation means and the way up that they fit."""

import base64
import io
import json

import pytest
from PIL import Image

from samestep.readers.image_text.detection.records import boxes_of
from samestep.utils.errors import UserError
from tests.readers.formats import load, picture, write

PHOTO, OTHER = picture(24), picture(24, "PNG")  # 40 x 20 pixels
VOC = (
    "<annotation>{}<size><width>40</width><height>20</height></size><object><name>mug</name>"
    "<bndbox><xmin>9</xmin><ymin>5</ymin><xmax>24</xmax><ymax>12</ymax></bndbox></object></annotation>"
)


def labelme(*shapes, **more):
    listed = [{"label": "mug", "shape_type": kind, "points": points, "group_id": 1} for kind, points in shapes]
    return {"shapes": listed, "imagePath": "a.jpg", "imageWidth": 40, "imageHeight": 20} | more


def label_studio(**value):
    result = {"type": "rectanglelabels", "original_width": 40, "original_height": 20}
    done = {"result": [result | {"value": value | {"rectanglelabels": ["mug"]}}]}
    skipped = {"data": {"image": "b.jpg"}, "annotations": [{"result": [], "was_cancelled": True}]}
    return [{"annotations": [done], "data": {"image": "/data/upload/3/0f3a9c1e-a.jpg"}}, skipped]


def coco(names, boxes, size=(40, 20), **more):
    return {
        "images": [{"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(names)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": box} | more for n, box in enumerate(boxes)],
        "categories": [{"id": 1, "name": "mug"}],
    }


def read(folder, files, **options):
    for name, data in files.items():
        write(folder / name, data if isinstance(data, str | bytes) else json.dumps(data))
    return load(folder, prompts=True, **options)


CORNERS = ("rectangle", [[24, 12], [8, 4]])
EXPORTS = {
    "LabelMe": {"day/a.json": labelme(CORNERS, ("point", [[1, 1]]))},
    "LabelMe's pieces": {
        "day/a.json": labelme(("polygon", [[8, 4], [9, 4], [9, 6]]), ("polygon", [[20, 9], [24, 12], [20, 12]]))
    },
    "LabelMe apart": {"json/x.json": labelme(CORNERS, imagePath="..\\day\\a.jpg")},
    "LabelMe's own image": {"x.json": labelme(CORNERS, imageData=base64.b64encode(PHOTO).decode())},
    "CVAT": {
        "annotations.xml": '<annotations><version>1.1</version><image name="a.jpg" width="40" height="20">'
        '<box label="mug" xtl="12" ytl="0" xbr="20" ybr="16" rotation="90"/></image></annotations>'
    },
    "Label Studio": {"project.json": label_studio(x=20, y=20, width=40, height=40)},
    "Label Studio rotated": {"project.json": label_studio(x=60, y=20, width=20, height=80, rotation=90)},
    "Create ML": {
        "a.json": [
            {
                "image": "a.jpg",
                "annotations": [{"label": "mug", "coordinates": {"x": 16, "y": 8, "width": 16, "height": 8}}],
            }
        ]
    },
    "COCO from a server": {"result.json": coco(["..\\media\\4\\a.jpg"], [[8, 4, 16, 8]])},
    "COCO rotated": {"result.json": coco(["a.jpg"], [[12, 0, 8, 16]], attributes={"rotation": 90})},
    "VOC with previews": {"xml/a.xml": VOC.format(""), "AnnotationsVisualization/a.jpg": OTHER, "Masks/a.png": OTHER},
    "VOC with a folder": {"xml/a.xml": VOC.format("<folder>day</folder>"), "copies/a.jpg": OTHER},
    "YOLO with previews": {"day/a.txt": "0 0.4 0.4 0.4 0.4", "classes.txt": "mug", "checked/a.jpg": OTHER},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_each_tool_s_export_gives_the_same_box_on_the_right_image(tmp_path, name):
    splits = read(tmp_path, EXPORTS[name] | {"day/a.jpg": PHOTO})
    (example,) = splits.train
    assert not splits.all_bad
    assert (example.prompt, example.image.read_bytes()) == ("detect mug", PHOTO)
    assert [(box.label, box.pixels((40, 20))) for box in boxes_of(example)] == [("mug", (8, 4, 24, 12))]


@pytest.mark.parametrize("box", [[20, 10, 30, 15], [0.5, 0.5, 0.25, 0.25], [0.5, 0.5, 0.75, 0.75]])
def test_coco_boxes_that_are_all_corners_or_fractions_are_read_so(tmp_path, box):
    splits = read(tmp_path, {"a.jpg": PHOTO, "result.json": coco(["a.jpg"] * 3, [box] * 3)})
    assert [boxes_of(each)[0].pixels((40, 20)) for each in splits.train] == [(20, 10, 30, 15)] * 3


def test_an_annotation_that_fits_two_images_asks_which(tmp_path):
    files = {"xml/a.xml": VOC.format(""), "day/a.jpg": PHOTO, "night/a.jpg": OTHER}
    assert "could mean day/a.jpg or night/a.jpg" in read(tmp_path, files).all_bad[0].reason
    assert read(tmp_path, {}, image_root=str(tmp_path / "night")).train[0].image.read_bytes() == OTHER


def test_a_damaged_labelme_file_is_listed_and_files_without_any_box_are_refused(tmp_path):
    splits = read(tmp_path, {"a.jpg": PHOTO, "a.json": labelme(CORNERS), "b.jpg": OTHER, "b.json": '{"vers'})
    assert len(splits.train) == 1
    assert "b.json: is not valid JSON" in str(splits.all_bad[0])
    unnamed = {"shapes": [{"label": None, "shape_type": "Rectangle", "points": CORNERS[1]}], "imagePath": "b.jpg"}
    assert read(tmp_path, {"b.json": unnamed}).all_bad[0].reason == "has a shape without a label"
    with pytest.raises(UserError, match="LabelMe's JSON, but no box or polygon"):
        read(tmp_path, {"a.json": labelme(flags={"mug": True})})


UPRIGHT_ONLY, STORED_ONLY, BOTH = [2, 25, 6, 10], [25, 2, 10, 6], [2, 4, 6, 10]


@pytest.mark.parametrize(
    ("stated", "telling", "meant"),
    [
        ((40, 20), UPRIGHT_ONLY, [(2, 25, 8, 35), (2, 4, 8, 14)]),
        ((20, 40), UPRIGHT_ONLY, [(2, 25, 8, 35), (2, 4, 8, 14)]),
        ((40, 20), STORED_ONLY, [(12, 25, 18, 35), (6, 2, 16, 8)]),
        ((20, 40), STORED_ONLY, [(12, 25, 18, 35), (6, 2, 16, 8)]),
    ],
)
def test_boxes_on_rotated_photos_lie_the_way_that_they_fit_whatever_size_is_stated(tmp_path, stated, telling, meant):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # shown a quarter turn clockwise, so that (x, y) comes to (20 - y, x)
    Image.new("RGB", (40, 20)).save(file, "JPEG", exif=exif)
    photos = dict.fromkeys(("a.jpg", "b.jpg"), file.getvalue())
    splits = read(tmp_path, photos | {"result.json": coco(photos, [telling, BOTH], stated)})
    assert [boxes_of(each)[0].pixels((20, 40)) for each in splits.train] == meant
    assert not splits.warnings
