"""What a user types is text, and what a run leaves behind is neither lost nor revealing."""

import json
from pathlib import Path

import pytest

from samestep.cli import main
from samestep.readers.image_text.schema.chats import read_chat, text_of
from samestep.tasks.vlm.saving import open_model
from tests.cases.vlm_families import FAMILIES
from tests.cases.vlm_models import about_one_image, picture
from tests.engine.test_model_card import hub  # noqa: F401
from tests.support.commands import RELEASED, refusal
from tests.tasks.vlm.test_families import families  # noqa: F401


@pytest.mark.parametrize("name", [*FAMILIES, "paligemma", "smolvlm", "tiny"])
def test_special_tokens_in_a_text_stay_text(name, folders, families):  # noqa: F811
    format = open_model((folders | families).get(name, RELEASED / "vlm/run")).format
    special = {number: each.content for number, each in format.tokenizer.added_tokens_decoder.items() if each.special}
    typed = f"a <image> {' '.join(each for each in special.values() if not each.startswith(('<loc', '<seg')))} b"

    def real(ids):
        return [each for each in ids if each in special]

    (answer,) = format.answer_ids([typed])
    assert real(answer) == [format.stop]
    assert format.decode(answer) == typed
    plain, asked = (
        about_one_image(format, picture(0), text, [("system", text), ("user", text), ("assistant", text)]).ids
        for text in ("a b", typed)
    )
    assert real(asked) == real(plain)
    assert format.tokenizer.decode(asked).count(typed) == 4


def test_a_marker_within_a_sentence_beside_an_image_part_is_a_word():
    parts = [{"type": "image"}, {"type": "text", "text": "<image>What does <image> mean in SVG?"}]
    (message,) = read_chat([{"role": "user", "content": parts}]).messages
    assert text_of(message["content"]) == "What does <image> mean in SVG?"


@pytest.fixture
def train(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abc"):
        picture(number).save(f"{name}.png")
        Path(f"{name}.csv").write_text(f"file_name,text\n{name}.png,{name}\n")
    flags = "--train_data a.csv --max_steps 1 --max_new_tokens 2 --checkpoint_dir run"
    return f"train vlm --model {folders['paligemma']} {flags}"


def test_each_test_set_has_its_own_answers(train, capsys):
    def references(name):
        return json.loads(Path(f"run/test_{name}_answers.jsonl").read_text())["references"]

    Path("run").mkdir()
    Path("run/test_one_answers.jsonl").write_text("mine")
    assert "did not write" in refusal(capsys, f"{train} --test_data one=b.csv two=c.csv")
    Path("run/test_one_answers.jsonl").unlink()
    main(f"{train} --test_data one=b.csv two=c.csv".split())
    main(f"{train} --test_only --test_data one=a.csv".split())
    assert [references(name) for name in ("one", "two", "only_one")] == [["b"], ["c"], ["a"]]


def test_an_upload_names_no_local_folder_and_the_local_adapter_still_loads(train, folders, hub):  # noqa: F811
    main(f"{train} --lora_rank 2 --push_to_hub toy".split())
    assert any(name.endswith("adapter_config.json") for name in hub.files)
    local = str(folders["paligemma"].parent.parent).encode()
    assert [name for name, content in hub.files.items() if local in content] == []
    adapter = next(Path("run/model").rglob("adapter_config.json")).parent
    assert open_model(adapter).answer([picture(0)]) == open_model("run").answer([picture(0)])
