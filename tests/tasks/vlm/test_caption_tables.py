"""`samestep caption` on a table: every format, bad rows, interruptions, sampling, and the user's files."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf

from samestep.cli import main
from samestep.tasks.vlm.generation import decoding
from samestep.tasks.vlm.generation.decoding import Sampling
from samestep.utils.outputs.ledger import Ledger
from tests.cases.vlm_families import save_qwen2_5_vl, save_qwen3_vl
from tests.cases.vlm_models import picture
from tests.support.commands import refusal
from tests.support.runs import snapshot

ROWS = [{"id": f"00{n}", "image": f"{n % 3}.png", "question": "Who" + "?" * (7 - n)} for n in range(7)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, folders):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(folders["smolvlm"])
    for number in range(3):
        picture(number).save(f"{number}.png")
    write("a.jsonl", ROWS)


@pytest.fixture
def asked(monkeypatch):
    """The size of each batch that is generated. A number in `asked.stop_at` interrupts that batch."""

    class Sizes(list):
        stop_at = None

    sizes, generate = Sizes(), decoding._answer

    def counted(model, questions, *more):
        if len(sizes) == sizes.stop_at:
            raise Killed
        sizes.append(len(questions))
        return generate(model, questions, *more)

    monkeypatch.setattr(decoding, "_answer", counted)
    return sizes


class Killed(BaseException):
    pass


def write(name, rows):
    Path(name).write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))


def read(name="a_answers.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def caption(words):
    main(f"caption model {words} --max_new_tokens 5".split())


@pytest.fixture(scope="module")
def theirs(folders):
    """transformers' own answer to a prompt that is written out by hand."""
    network = hf.AutoModelForImageTextToText.from_pretrained(folders["smolvlm"])
    processor = hf.AutoProcessor.from_pretrained(folders["smolvlm"])

    def answer(text, *numbers):
        images = [[picture(number) for number in numbers]] if numbers else None
        inputs = processor(text=[f"<bos>{text}<end>\nassistant:"], images=images, return_tensors="pt")
        ids = network.generate(**inputs, max_new_tokens=5, eos_token_id=processor.tokenizer.encode("<end>"))
        return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    return answer


def test_the_answers_stand_beside_the_columns_in_each_format(theirs):
    expected = [row | {"answer": theirs(f"user:<image> {row['question']}", n % 3)} for n, row in enumerate(ROWS)]
    assert len({row["answer"] for row in expected}) > 2
    Path("a.csv").write_text("id;image;question\n" + "".join(";".join(row.values()) + "\n" for row in ROWS))
    caption("a.csv --out new/out.jsonl --batch_size 3")
    assert read("new/out.jsonl") == expected

    embedded = [{"image": {"bytes": Path(row["image"]).read_bytes(), "path": None}} for row in ROWS]
    table = pa.Table.from_pylist([row | image for row, image in zip(ROWS, embedded, strict=True)])
    pq.write_table(table, "b.parquet")
    with pa.ipc.new_stream("c.arrow", table.schema) as file:
        file.write_table(table)
    for name in ("b.parquet", "c.arrow"):
        caption(name)
        written = pq.read_table(f"{name[0]}_answers.parquet").to_pylist()
        assert written == [row | image for row, image in zip(expected, embedded, strict=True)]


@pytest.mark.slow
def test_a_saved_data_set_keeps_its_features(theirs):
    import datasets

    data = datasets.Dataset.from_list([{"image": picture(n), "question": "Who?"} for n in range(2)])
    data.save_to_disk("saved", num_shards=2)
    caption("saved")
    written = datasets.Dataset.from_parquet("saved_answers.parquet", cache_dir="cache")
    assert written.features["image"] == data.features["image"]
    assert list(written["answer"]) == [theirs("user:<image> Who?", n) for n in range(2)]


def test_chats_are_asked_as_training_reads_them(theirs):
    def said(*texts, keys=("role", "content"), roles=("user", "assistant")):
        return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]

    tables = {
        "messages": [
            ({"messages": said("Hi.")}, ["user: Hi."]),
            ({"messages": said("<image>A<image>B"), "images": ["1.png", "2.png"]}, ["user:<image> A<image> B", 1, 2]),
            ({"messages": said("A", "B", "C", "known")}, ["user: A<end>\nassistant: B<end>\nuser: C"]),
            ({"messages": said("A", ""), "system": "Own."}, ["system: Own.<end>\nuser: A"]),
            (
                {"messages": said("<image>A", keys=("from", "value"), roles=["human"]), "images": ["0.png"]},
                ["user:<image> A", 0],
            ),
            ({"messages": [{"user": "A", "assistant": None}], "images": ["0.png"]}, ["user:<image> A", 0]),
        ],
        "trl": [({"prompt": said("A"), "images": ["1.png"]}, ["user:<image> A", 1])],
        "alpaca": [
            (
                {"instruction": "A", "input": "B", "history": [["C", "D"]]},
                ["user: C<end>\nassistant: D<end>\nuser: A\nB"],
            )
        ],
    }
    for name, cases in tables.items():
        write(f"{name}.jsonl", [row for row, _ in cases])
        caption(f"{name}.jsonl --system Be.")
        assert read(f"{name}_answers.jsonl") == [
            row | {"answer": theirs(text if "system" in row else f"system: Be.<end>\n{text}", *images)}
            for row, (text, *images) in cases
        ]


def test_a_labelled_table_keeps_its_answers_and_images_alone_get_the_prompt(theirs, capsys):
    write("b.jsonl", [{"photo": "1.png", "text": "Why?", "Answer": "mine", "split": "other"}])
    caption("b.jsonl --prompt_column text")
    assert [(row["Answer"], row["model_answer"]) for row in read("b_answers.jsonl")] == [
        ("mine", theirs("user:<image> Why?", 1))
    ]
    caption("1.png --prompt Why? --out images.jsonl")
    assert read("images.jsonl") == [{"image": "1.png", "answer": theirs("user:<image> Why?", 1)}]
    assert "Rows without a question: 1. They were asked 'Why?'" in capsys.readouterr().err


def test_a_bad_row_is_named_keeps_its_place_and_is_answered_alone_once_fixed(capsys, asked):
    Path("broken.png").write_bytes(Path("0.png").read_bytes()[:60])
    faulty = [
        ROWS[1] | {"image": "gone.png"},
        "{no json",
        ROWS[2] | {"image": "broken.png"},
        ROWS[3] | {"question": "?" * 3000},
    ]
    write("a.jsonl", [ROWS[0], *faulty, ROWS[4]])
    caption("a.jsonl")
    rows, printed = read(), capsys.readouterr().err
    assert [row.get("id") for row in rows] == ["000", "001", None, "002", "003", "004"]
    assert [row["answer"] is None for row in rows] == [False, True, True, True, True, False]
    for number, reason in enumerate(["gone.png is missing", "not valid JSON", "broken.png", "positions"], 2):
        assert reason in rows[number - 1]["error"]
        assert f"a.jsonl (row {number})" in printed
    picture(5).save("gone.png")
    caption("a.jsonl")
    assert asked == [2, 1]
    assert read()[1]["error"] is None
    write("b.jsonl", faulty[1:])
    assert "No row can be answered" in refusal(capsys, "caption model b.jsonl")


@pytest.mark.parametrize("flags", ["", "--temperature 1.5 --top_p 0.9 --seed 3"], ids=["greedy", "sampled"])
def test_neither_the_batch_size_nor_an_interruption_changes_an_answer(asked, flags):
    caption(f"a.jsonl {flags} --out whole.jsonl")
    asked.stop_at = 3
    with pytest.raises(Killed):
        caption(f"a.jsonl {flags} --batch_size 2")
    assert not Path("a_answers.jsonl").exists()
    asked.stop_at = None
    for _ in range(2):
        caption(f"a.jsonl {flags} --batch_size 3")
        assert read() == read("whole.jsonl")
    assert asked == [7, 2, 2, 3]


def test_a_kill_while_the_table_is_put_in_place_loses_nothing(monkeypatch, asked):
    add = Ledger.add

    def killed(*arguments):
        add(*arguments)
        raise Killed

    caption("a.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "add", killed)
        with pytest.raises(Killed):
            caption("a.jsonl --temperature 2")
    greedy = read()
    caption("a.jsonl --temperature 2")
    assert read() != greedy
    assert asked == [7, 7]
    assert not list(Path().glob(".*.tmp*"))


def test_another_model_or_other_settings_are_noticed(asked, capsys, folders):
    asked.stop_at = 1
    with pytest.raises(Killed):
        caption("a.jsonl --batch_size 4")
    asked.stop_at, command = None, "caption model a.jsonl --max_new_tokens 5"
    for flags, change in {"--system A": "--system was ''", "--top_p 0.5": "--top_p", "--image_size 16": "size"}.items():
        assert change in refusal(capsys, f"{command} {flags}")
    assert "the model has changed" in refusal(capsys, command.replace("model", str(folders["paligemma"])))
    picture(9).save("2.png")  # the image of one row that is done, and of one that is not
    caption("a.jsonl")
    assert asked == [4, 4]
    caption("a.jsonl --system A")
    assert "will be replaced" in capsys.readouterr().err
    assert asked == [4, 4, 7]


def test_no_file_of_the_users_is_replaced(capsys):
    Path("mine.csv").write_text("mine")
    caption("a.jsonl")
    write("a_answers.jsonl", [row | {"answer": "corrected"} for row in read()])
    before = snapshot(Path())
    for out, reason in {"a.jsonl": "is an input", "mine.csv": "did not write", "a_answers.jsonl": "edited"}.items():
        assert reason in refusal(capsys, f"caption model a.jsonl --out {out}")
    assert snapshot(Path()) == before


def test_equal_rows_get_samples_of_their_own_and_the_seed_changes_them(capsys):
    write("a.jsonl", ROWS[:1] * 4)
    for seed in (0, 1):
        caption(f"a.jsonl --temperature 2 --seed {seed} --out {seed}.jsonl")
    assert len({row["answer"] for seed in (0, 1) for row in read(f"{seed}.jsonl")}) == 8
    printed = []
    for size in (1, 2):
        caption(f"0.png 1.png 2.png --temperature 2 --batch_size {size} --prompt {ROWS[0]['question']} --jsonl")
        printed.append([json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()])
    assert printed[0] == printed[1]
    assert printed[0][0] == read("0.jsonl")[0]["answer"]


@pytest.mark.parametrize(
    ("save", "expected"), [(save_qwen3_vl, [0, 0.4, 8, 1.6]), (save_qwen2_5_vl, [0, 25, 200, 100])]
)
def test_boxes_come_in_the_photos_pixels_from_each_familys_numbers(monkeypatch, capsys, save, expected):
    # Qwen3-VL counts thousandths. Qwen2.5-VL counts pixels of the image that it sees, which is 40 x 16 here.
    answer = '[{"bbox_2d": [0, 4, 32, 16], "label": "cat"}]'
    monkeypatch.setattr(decoding, "_answer", lambda _, questions, *more: [answer] * len(questions))
    save(Path("qwen"))
    picture(0, (250, 100)).save("0.png")
    write("a.jsonl", [ROWS[0], {"question": "No image?"}])
    main(["caption", "qwen", "a.jsonl", "--max_pixels", "700"])
    (box,), nothing = (row["boxes"] for row in read())
    assert (box["label"], box["box"], nothing) == ("cat", expected, [])
    main(["caption", "qwen", "0.png", "--max_pixels", "700", "--prompt", ROWS[0]["question"], "--jsonl"])
    line = json.loads(capsys.readouterr().out)
    assert line["boxes"] == [{"label": "cat", "box": [round(edge) for edge in expected]}]
    assert 0 < line["confidences"][0] == box["confidence"] < 1


def test_samples_follow_the_tempered_nucleus():
    # At half the temperature the probabilities are 16, 9, 4 and 1 in 30, and the first three reach 0.9.
    scores = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(4000, 4)
    for processor in Sampling(0.5, 0.9).processors(range(4000)):
        scores = processor(None, scores)
    shares = scores.argmax(1).bincount(minlength=4) / 4000
    assert shares.tolist() == pytest.approx([16 / 29, 9 / 29, 4 / 29, 0], abs=0.025)
    assert shares[3] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.jsonl 0.png", "one table alone"),
        ("a.jsonl --out a.xlsx", "does not name a table"),
        ("a.jsonl --prompt_column questoin", "Did you mean question?"),
        ("0.png --image_root .", "is for a table"),
        ("a.jsonl --top_p 0", "--top_p must be above 0"),
        ("a.jsonl --temperature 1 --num_beams 2", "either sampled or searched"),
    ],
)
def test_a_mistake_gets_one_message(capsys, words, message):
    assert message in refusal(capsys, f"caption model {words}")
