import numpy as np
import pytest
from PIL import Image

from samestep.readers.exif.options import SpliceSetOptions
from samestep.readers.exif.splice_sets import Case, find_cases, read_mask
from samestep.utils.errors import BadExample, UserError

TRUTH = np.zeros((32, 48), dtype=bool)
TRUTH[:16, 16:32] = True
WHITE, BLACK = (255, 255, 255), (0, 0, 0)
# A spliced photo, its mask, the mask's colours inside and outside the splice, and an authentic photo.
LAYOUTS = {
    "Columbia": ("4cam_splc/a.tif", "4cam_splc/edgemask/a_edgemask.jpg", (0, 200, 0), (200, 0, 0), "4cam_auth/b.tif"),
    "DSO-1": ("DSO-1/splicing-01.png", "DSO-1-Fake-Images-Masks/splicing-01.png", BLACK, WHITE, "DSO-1/normal-01.png"),
    "Realistic": ("D90/tampered-realistic/a.TIF", "D90/ground-truth/a.PNG", (90, 90, 90), BLACK, "D90/pristine/a.TIF"),
    "In-the-Wild": ("images/a.jpg", "masks/a.png", (1, 0, 0), BLACK, None),
    "Hays": ("a.jpg", "a_mask.jpg", WHITE, BLACK, None),
}


def save(path, inside=WHITE, outside=BLACK):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.where(TRUTH[..., None], inside, outside).astype(np.uint8)).save(path)
    return path


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_public_set_is_read_in_its_own_layout(tmp_path, name):
    photo, mask, inside, outside, authentic = LAYOUTS[name]
    expected = [(save(tmp_path / photo), True)] + ([(save(tmp_path / authentic), False)] if authentic else [])
    save(tmp_path / mask, inside, outside)
    cases = find_cases([str(tmp_path)], SpliceSetOptions())
    assert [(case.photo, case.spliced) for case in cases] == expected
    np.testing.assert_array_equal(read_mask(cases[0], 32, 48), TRUTH)


def test_a_table_gives_masks_and_authentic_photos(tmp_path):
    table = "My splices\r\nFile Name;Mask;authentic\r\nin\\a.png;m.png;o.png\r\nb.png;;\r\nc.png;n.png;o.png\r\n"
    (tmp_path / "metadata.csv").write_text(table, encoding="utf-8-sig")
    assert find_cases([str(tmp_path)], SpliceSetOptions()) == [
        Case(tmp_path / "in/a.png", True, tmp_path / "m.png"),
        Case(tmp_path / "b.png", False),
        Case(tmp_path / "c.png", True, tmp_path / "n.png"),
        Case(tmp_path / "o.png", False),
    ]
    with pytest.raises(UserError, match="no column 'truth'"):
        find_cases([str(tmp_path)], SpliceSetOptions(mask_column="truth"))


def test_a_plain_folder_has_no_truth_and_earlier_results_in_it_are_passed_over(tmp_path):
    photo = save(tmp_path / "images/a.jpg")
    save(tmp_path / "out/a.mask.png")
    (tmp_path / "metadata.csv").write_text("file_name,text\nimages/a.jpg,a dog\n")
    assert find_cases([str(tmp_path)], SpliceSetOptions(), ignore=tmp_path / "out") == [Case(photo)]


@pytest.mark.parametrize(
    "pixels",
    [TRUTH, TRUTH.astype(np.uint8), TRUTH.astype(np.uint16) * 256, TRUTH[::2, ::2], np.rot90(TRUTH)]
    + [np.where(TRUTH[..., None], paint, (255, 255, 255, 0)).astype(np.uint8) for paint in ([0, 0, 0, 255], [9] * 4)],
    ids=["1-bit", "0 and 1", "16-bit", "half size", "as stored", "black layer", "faint layer"],
)
def test_masks_are_read_as_people_save_them(tmp_path, pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (32, 48)).save(tmp_path / "a.jpg", exif=exif)
    Image.fromarray(pixels).save(tmp_path / "m.png")
    np.testing.assert_array_equal(read_mask(Case(tmp_path / "a.jpg", True, tmp_path / "m.png"), 32, 48), TRUTH)


def test_a_mask_of_another_shape_is_refused(tmp_path):
    with pytest.raises(BadExample, match="is 48x32, and its photo is 90x32"):
        read_mask(Case(tmp_path / "a.jpg", True, save(tmp_path / "m.png")), 32, 90)


def test_a_table_is_read_in_the_encoding_that_is_named(tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,mask\nщи.png,\n", encoding="cp1251")
    assert find_cases([str(tmp_path)], SpliceSetOptions(encoding="cp1251")) == [Case(tmp_path / "щи.png", False)]
    with pytest.raises(UserError, match="--encoding"):
        find_cases([str(tmp_path)], SpliceSetOptions())
