"""Tables of text pairs or of image pairs are refused by name, and tables that only look like them are read."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.image_text.rewriting import read_data
from samestep.utils.errors import UserError


@pytest.fixture
def table(tmp_path):
    for number, name in enumerate("ab"):
        Image.new("L", (4, 4), 100 * number).save(tmp_path / f"{name}.png")

    def write(text):
        (tmp_path / "table.csv").write_text(text)
        return [str(tmp_path / "table.csv")]

    return write


@pytest.mark.parametrize(
    ("text", "options", "kind"),
    [
        ("anchor,positive\ndog,puppy\n", {}, "text-text"),
        ("sentence1,sentence2,label\nA man walks.,Someone moves.,1\n", {}, "text-text"),
        ("q,text\nwhere does a dog live,in a kennel\n", {"image_column": "q"}, "text-text"),
        ("image1,image2\na.png,b.png\n", {}, "image-image"),
        ("image,positive\na.png,b.png\n", {"text_column": "positive"}, "image-image"),
        ("image_a,image_b,label\na.png,b.png,same\nb.png,a.png,different\n", {}, "image-image"),
    ],
)
def test_a_table_of_one_modality_is_refused_by_name(table, text, options, kind):
    with pytest.raises(UserError, match=f"is an? {kind} table"):
        read_data(table(text), SourceOptions(**options))


@pytest.mark.parametrize(
    "text",
    [
        "image,text\na.png,Sunset over the bay.jpg\n",
        "image,mask,label\na.png,b.png,yes\n",
        "image,image2,title\na.png,b.png,a red shoe\n",
        "id,title,description\na,a red shoe,it is made of leather\n",
    ],
)
def test_a_second_image_or_text_beside_a_pair_is_no_reason(table, text):
    assert [example.image.name for example in read_data(table(text), SourceOptions()).examples] == ["a.png"]


def test_parquet_files_are_refused_by_name_too(table, tmp_path):
    image = {"bytes": (tmp_path / "a.png").read_bytes(), "path": "a.png"}
    for kind, cell in (("image-image", image), ("text-text", "some words")):
        pq.write_table(pa.table({"anchor": [cell], "positive": [cell]}), tmp_path / "pairs.parquet")
        with pytest.raises(UserError, match=kind):
            read_data([str(tmp_path / "pairs.parquet")], SourceOptions())
