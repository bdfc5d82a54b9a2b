"""Boxes as text, under crops and flips, and their average precision."""

import json
import random

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from samestep.readers.image_text.detection.records import Box
from samestep.readers.image_text.schema.rows import BOXES, Example
from samestep.readers.images.files import ImageRef
from samestep.tasks.vlm.detection.boxes import find_boxes, parse_boxes, write_boxes
from samestep.tasks.vlm.detection.examples import BoxWriter, true_boxes
from samestep.tasks.vlm.metrics.boxes import average_precision

TWO = [Box(0.1, 0.2, 0.5, 1.0, "cat"), Box(0.0, 0.25, 0.75, 0.5, 'sign "é" {1}')]
IMAGE = ImageRef("a.png", "/a.png")


@pytest.mark.parametrize(
    ("format", "seen", "text"),
    [
        ("loc", (1000, 1000), "<loc0102><loc0205><loc0512><loc1023> cat"),
        (
            "qwen2_vl",
            (1000, 1000),
            "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(200,100),(1000,500)<|box_end|>",
        ),
        ("json_1000", (1000, 1000), '[{"bbox_2d": [200, 100, 1000, 500], "label": "cat"}]'),
        ("json_pixels", (840, 560), '[{"bbox_2d": [168, 56, 840, 280], "label": "cat"}]'),
    ],
)
def test_each_convention_is_written_as_published_and_read_back(format, seen, text):
    assert write_boxes(TWO[:1], format, seen) == text
    assert not list(find_boxes(write_boxes([], format, seen), format, seen))
    found = [box for box, _ in find_boxes(write_boxes(TWO, format, seen), format, seen)]
    assert [box.label for box in found] == [box.label for box in TWO]
    assert np.allclose([box[:4] for box in found], [box[:4] for box in TWO], atol=1e-3)


def test_an_untidy_or_unfinished_json_answer_keeps_its_complete_boxes():
    text = '```json\n[{"label": "a", "bbox_2d": [0, 0, 2000, 500]}, {"bbox_2d": [1, NaN, 2, 3]}, {"bbox_2d": [1, 2'
    assert [box for box, _ in find_boxes(text, "json_1000")] == [Box(0, 0, 0.5, 1, "a")]


@pytest.mark.parametrize("kind", [BOXES, "prefix"])
def test_boxes_stay_on_their_objects_under_crops_and_flips(kind):
    picture, box = Image.new("RGB", (200, 100)), Box(0.1, 0.05, 0.5, 0.3, "spot")
    picture.paste("white", box.pixels(picture.size))
    example = Example(IMAGE, json.dumps([box]) if kind == BOXES else write_boxes([box], "loc"), "detect spot", kind)
    corners, lost = set(), 0
    for seed in range(60):
        random.seed(seed)
        written, moved = BoxWriter(flips="both").moved(example, picture, side=0.7)
        if boxes := parse_boxes(written.text):
            assert boxes[0].pixels(moved.size) == moved.getbbox()
            corners.add((boxes[0].left < 0.4, boxes[0].top < 0.2))
        else:
            assert np.asarray(moved.convert("1")).sum() <= 0.4 * 50 * 40
            lost += 1
    assert len(corners) == 4 and lost


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("where is the left cat?", "<loc0001><loc0002><loc0003><loc0004> cat"),
        ("detect cat", "A cat <loc0001><loc0002><loc0003><loc0004> sleeps"),
        ("detect cat", "<loc0001><loc0002><loc0003><loc0004><seg001> cat"),
    ],
)
def test_an_answer_that_is_more_than_boxes_is_never_moved(prompt, text):
    assert true_boxes(Example(IMAGE, text, prompt, "prefix")) is None


def test_average_precision_is_that_of_pycocotools_on_pixels():
    rng, names = np.random.default_rng(0), ["a", "b", "c"]
    sizes = rng.integers(200, 900, (25, 2)).tolist()
    true, found = [], []
    for image in range(len(sizes)):
        for _ in range(rng.integers(6)):
            box, fields = rng.uniform(10, 95, 4), {"image_id": image, "category_id": int(rng.integers(3))}
            crowd = int(rng.random() < 0.15)
            true.append({**fields, "id": len(true) + 1, "bbox": list(box), "area": box[2] * box[3], "iscrowd": crowd})
            for _ in range(rng.integers(3)):
                found.append({**fields, "bbox": list(box + rng.uniform(-8, 8, 4)), "score": rng.random()})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(sizes))],
        "categories": [{"id": number} for number in range(3)],
        "annotations": true,
    }
    coco.createIndex()
    theirs = COCOeval(coco, coco.loadRes(found), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()

    def boxes(records):
        images = [[] for _ in sizes]
        for each in records:
            (x, y, w, h), (width, height) = each["bbox"], sizes[each["image_id"]]
            edges = (y / height, x / width, (y + h) / height, (x + w) / width)
            more = ("crowd" * each["iscrowd"], each.get("score", 1))
            images[each["image_id"]].append(Box(*edges, names[each["category_id"]], *more))
        return images

    ours = average_precision(boxes(found), boxes(true))
    assert 0.1 < ours["map"] < ours["map50"] < 0.9
    assert [ours["map"], ours["map50"]] == pytest.approx(theirs.stats[:2])
    of_b = theirs.eval["precision"][:, :, 1, 0, 2]
    assert [ours["ap_b"], ours["ap50_b"]] == pytest.approx([of_b.mean(), of_b[0].mean()])


def test_a_difficult_box_is_neither_missed_nor_wrongly_found():
    plain, difficult = Box(0, 0, 0.2, 0.2, "a"), Box(0.5, 0.5, 1, 1, "a", "difficult")
    last = plain._replace(confidence=0.1)
    for found, expected in (([], 1), ([Box(0.5, 0.5, 1, 1, "a")], 1), ([Box(0.5, 0.5, 0.6, 0.6, "a")], 0.5)):
        assert average_precision([[*found, last]], [[plain, difficult]])["map50"] == pytest.approx(expected)
    assert average_precision([[]], [[plain]])["map"] == 0
