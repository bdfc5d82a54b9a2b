import json

import pytest
from PIL import Image

from samestep.cli import main
from samestep.tasks.common.inspection import inspect_examples
from samestep.tasks.contrastive.inspection import Options
from tests.readers import formats
from tests.readers.formats import pairs

PAIRS = pairs()


@pytest.fixture
def data(tmp_path):
    formats.metadata_csv(tmp_path, [*PAIRS, PAIRS[0]._replace(name="\x1b[2J.jpg", data=b"")])
    return str(tmp_path)


def test_jsonl_prints_only_the_usable_examples(data, capsys):
    main(["inspect", "contrastive", data, "--jsonl"])
    out, err = capsys.readouterr()
    assert list(map(json.loads, out.splitlines())) == [
        {"image": each.name, "text": each.text, "width": 16 + n, "height": 20} for n, each in enumerate(PAIRS)
    ]
    assert "(row 10): \\x1b[2J.jpg is an empty file" in err


def test_the_summary_gives_columns_counts_lengths_problems_and_a_sheet(data, tmp_path, capsys):
    main(["inspect", "contrastive", data, "--sheet", str(tmp_path / "sheet.png")])
    out = capsys.readouterr().out
    for part in (
        *(
            "image from 'file_name', text from 'text'",
            "7 training examples of 7 images",
            "width: 17 to 23",
            "width: 16;",
        ),
        *(
            "words in a text: 1 to 4",
            "1 validation examples (held out)",
            "1 of 9 examples would be left out",
            "would stop",
        ),
    ):
        assert part in out
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert len(sheet.getcolors(1 << 24)) > 1000


def test_a_task_may_leave_out_more(data, capsys):
    args = Options((data,), jsonl=True)
    inspect_examples(args, args, lambda each, *_: each.row, lambda each: None if each.text == "007" else "no number")
    out, err = capsys.readouterr()
    assert out == "4\n"
    assert "8 of 9 examples" in err and "(row 2): no number" in err


def test_a_limit_leaves_later_shards_unread(tmp_path, capsys):
    pattern = formats.shards(tmp_path, PAIRS)
    formats.write(tmp_path / "part-0002.tar", b"junk")
    main(["inspect", "contrastive", pattern, "--jsonl", "--limit", "4"])
    assert [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()] == formats.TEXTS[:4]


def test_data_with_nothing_usable_ends_with_status_2(tmp_path, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["inspect", "contrastive", str(formats.write(tmp_path / "t.csv", "image,text\ngone.jpg,a\n"))])
    assert stopped.value.code == 2
    assert "gone.jpg is missing" in capsys.readouterr().err
