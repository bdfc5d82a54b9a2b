import pytest
from PIL import Image

from samestep.readers.image_text.detection.records import Box
from samestep.tasks.vlm.detection.boxes import box_problem, parse_boxes
from samestep.tasks.vlm.detection.display import draw_boxes
from samestep.tasks.vlm.metrics.boxes import matched_iou
from samestep.tasks.vlm.metrics.text import score, words


def test_cider_and_bleu_equal_pycocoevalcap():
    cases = {
        "A dog runs on the wet grass .": ["a dog runs on the grass", "The brown dog is running on wet grass."],
        "two children play play in the snow": [
            "two children play in the snow",
            "kids in the snow",
            "children throw snow at each other",
        ],
        "a man": ["a man rides a red bicycle down a hill"],
        "": ["an empty street", "a street at night"],
        "a red kite over the sea": ["a kite flies over the sea", "a red kite over the beach"],
    }
    scores = score(list(cases), list(cases.values()))
    # From pycocoevalcap 1.2's Cider and Bleu(4), given the lower-cased words.
    assert scores["cider"] == pytest.approx(2.8879575129161985)
    assert scores["bleu4"] == pytest.approx(0.5036143281249561)


def test_exact_match_takes_any_reference_and_forgives_only_case_spacing_and_a_full_stop():
    assert score([" Red  car.", "two"], [["red car"], ["2", "two"]])["exact_match"] == 1
    assert score(["15", "red"], [["-1.5"], ["red car"]])["exact_match"] == 0


def test_words_of_other_scripts_stay_whole():
    assert words("Ein Mädchen, 狗在跑 कुत्ता।") == ["ein", "mädchen", "狗", "在", "跑", "कुत्ता"]


def test_boxes_are_read_as_y_min_x_min_y_max_x_max():
    cat, dog = parse_boxes("<loc0000><loc0341><loc0682><loc1023> black cat ; <loc0001><loc0002><loc0003><loc0004> dog")
    assert (cat.label, dog.label) == ("black cat", "dog")
    assert cat.pixels((300, 150)) == (100, 0, 300, 100)
    assert parse_boxes("<loc0001><loc0002> cat") == []


def test_iou_matches_boxes_one_to_one_by_label():
    left, wide = Box(0, 0, 1, 0.25, "cat"), Box(0, 0, 1, 1, "cat")
    assert matched_iou([left], [wide]) == 0.25
    assert matched_iou([left, wide], [wide, left]) == 1
    assert matched_iou([wide, wide], [wide]) == 0.5
    assert matched_iou([wide._replace(label="dog")], [wide]) == 0


def test_iou_counts_missed_and_invented_boxes_but_not_captions():
    box = "<loc0000><loc0000><loc0500><loc0500> cat"
    assert score([box, "nothing", box, "a cat"], [[box], [box], ["none"], ["a cat"]], boxes=True)["iou"] == 1 / 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<loc0000><loc0000><loc1024><loc0500> cat", "between"),
        ("<loc0><loc0><loc12><loc50> cat", "four digits"),
        ("<loc0000><loc0000><loc0500> cat", "four locations"),
        ("<loc0600><loc0000><loc0500><loc0500> cat", "order"),
    ],
)
def test_a_miswritten_box_is_named(text, cause):
    assert cause in box_problem(text)


def test_a_box_is_drawn_where_it_is():
    drawn = draw_boxes(Image.new("RGB", (200, 100)), [Box(0.1, 0.5, 0.9, 0.75, "")])
    assert drawn.getbbox() == (100, 10, 151, 91)
