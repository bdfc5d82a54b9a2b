"""Preference data, tools and reasoning, as TRL, LLaMA-Factory, ms-swift, OpenAI and Anthropic write them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep.cli import main
from samestep.readers.image_text.schema.chats import text_of
from samestep.utils.errors import UserError
from tests.readers.formats import load, picture, write, write_csv, write_jsonl

ASKED, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Q?"), *(("assistant", x) for x in "GB")]
)
HUMAN, GPT = {"from": "human", "value": "Q?"}, {"from": "gpt", "value": "G"}
PAIRS = {
    "texts": {"prompt": "Q?", "chosen": "G", "rejected": "B"},
    "messages": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "implicit messages": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "implicit texts": {"chosen": "Q? G", "rejected": "Q? B"},
    "ultrafeedback": {"prompt": "Q?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    "hh": {"chosen": "\n\nHuman: Q?\n\nAssistant: G", "rejected": "\n\nHuman: Q?\n\nAssistant: B"},
    "alpaca": {"instruction": "Q?", "input": "", "chosen": "G", "rejected": "B"},
    "only input": {"input": "Q?", "chosen": "G", "rejected": "B"},
    "sharegpt": {"conversations": [HUMAN], "chosen": GPT, "rejected": {"from": "gpt", "value": "B"}},
    "swift": {"messages": [ASKED, GOOD], "rejected_response": "B"},
    "swift 2": {"query": "Q?", "response": "G", "rejected_response": "B"},
    "arena": {"prompt": "Q?", "response_a": "B", "response_b": "G", "winner": "model_b"},
    "openai": {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **options: load(write_jsonl(tmp_path / "a.jsonl", rows), prompts=True, **options)


def told(example):
    return [text_of(each["content"]) for each in example.messages], example.rejected_text, example.is_bad


@pytest.mark.parametrize("name", PAIRS)
def test_each_format_gives_the_same_pair_or_its_two_rated_answers(read, name):
    assert list(map(told, read(PAIRS[name], objective="dpo").train)) == [(["Q?", "G"], "B", False)]
    rated = [(["Q?", "G"], "", False), (["Q?", "B"], "", True)]
    assert list(map(told, read(PAIRS[name], objective="kto").train)) == rated
    with pytest.raises(UserError, match="--objective dpo"):
        read(PAIRS[name])


@pytest.mark.parametrize("name", ["messages", "sharegpt"])
def test_pairs_with_images_are_read_from_csv_and_parquet(tmp_path, name):
    write(tmp_path / "a.jpg", picture(1))
    row = PAIRS[name]
    write_csv(tmp_path / "t.csv", [("images", *row), ('["a.jpg", "a.jpg"]', *map(json.dumps, row.values()))])
    held = row | {"images": [{"bytes": picture(1), "path": None}] * 2}
    pq.write_table(pa.Table.from_pylist([held]), tmp_path / "t.parquet")
    for table in ("t.csv", "t.parquet"):
        (example,) = load(tmp_path / table, prompts=True, objective="dpo").train
        assert (told(example), len(example.images)) == ((["Q?", "G"], "B", False), 2)


@pytest.mark.parametrize(
    ("row", "column", "good", "bad"),
    [
        ({"prompt": "Q?", "completion": "G"}, "label", True, False),
        ({"prompt": [ASKED], "completion": [GOOD]}, "label", 1, 0),
        ({"messages": [ASKED, GOOD]}, "label", "TRUE", "FALSE"),
        ({"instruction": "Q?", "input": "", "output": "G"}, "kto_tag", "true", "false"),
        ({"conversations": [HUMAN, GPT]}, "feedback", "thumbs_up", "thumbs_down"),
        ({"question": "Q?", "answer": "G"}, "is_wrong", False, True),
    ],
)
def test_rated_answers_keep_their_labels(read, row, column, good, bad):
    rows = [row | {column: each} for each in (good, bad, "perhaps")]
    splits = read(*rows, objective="kto")
    assert list(map(told, splits.train)) == [(["Q?", "G"], "", False), (["Q?", "G"], "", True)]
    assert "not true or false" in splits.bad["train"][0].reason
    for objective in ("sft", "dpo"):
        with pytest.raises(UserError, match="--objective kto"):
            read(*rows, objective=objective)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rejected": [GOOD]}, "are the same"),
        ({"rejected": None}, "an answer is empty"),
        ({"rejected": [BAD, ASKED, BAD]}, "differ before their last answer"),
    ],
)
def test_a_pair_that_cannot_be_compared_is_left_out(read, change, reason):
    (bad,) = read(PAIRS["messages"], PAIRS["messages"] | change, objective="dpo").bad["train"]
    assert reason in bad.reason


def test_data_without_preferences_is_refused_with_an_objective(read):
    with pytest.raises(UserError, match="leave out --objective"):
        read({"prompt": "Q?", "completion": "G"}, objective="dpo")


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_all_answers_to_a_prompt_are_held_out_together_and_count_in_the_fingerprint(read, objective):
    rows = [{"prompt": f"Q{number % 8}", "chosen": f"G{number}", "rejected": "B"} for number in range(24)]
    splits = read(*rows, objective=objective, val_fraction=0.25)
    train, val = ({each.prompt for each in part} for part in (splits.train, splits.val))
    assert (len(train), len(val)) == (6, 2)
    prints = {read(rows[0] | {"rejected": text}, objective=objective).train.fingerprint for text in "BC"}
    assert len(prints) == 2


def test_inspect_lists_both_answers(tmp_path, capsys):
    main(["inspect", "vlm", str(write_jsonl(tmp_path / "a.jsonl", [PAIRS["texts"]])), "--objective", "dpo", "--jsonl"])
    line = json.loads(capsys.readouterr().out)
    assert (line["prefix"], line["suffix"], line["rejected"]) == ("Q?", "G", "B")


FUNCTION = {"name": "add", "parameters": {"type": "object"}}
CALLED = {"name": "add", "arguments": {"a": 1}}
WRITTEN = {"function": {"name": "add", "arguments": '{"a": 1}'}}
AGENTS = {
    "openai": {
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            ASKED,
            {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [WRITTEN]},
            {"role": "tool", "content": {"sum": 1}},
            GOOD,
        ],
    },
    "llama-factory": {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            HUMAN,
            {"from": "function_call", "value": f"<think>Hm.</think>\n{json.dumps(CALLED)}"},
            {"from": "observation", "value": '{"sum": 1}'},
            GPT,
        ],
    },
    "swift": {
        "tools": [json.dumps(FUNCTION)],
        "messages": [
            ASKED,
            {"role": "assistant", "content": "", "reasoning_content": "Hm."},
            {"role": "tool_call", "content": json.dumps(CALLED)},
            {"role": "tool_response", "content": '{"sum": 1}'},
            GOOD,
        ],
    },
    "anthropic": {
        "tools": [{"name": "add", "input_schema": {"type": "object"}}],
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "name": "add", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": '{"sum": 1}'}]},
            GOOD,
        ],
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_each_format_gives_the_same_tools_calls_results_and_reasoning(read, name):
    def text(said):
        return [{"type": "text", "text": said}]

    splits = read(AGENTS[name])
    calls = [{"type": "function", "function": CALLED}]
    assert splits.train[0].messages == [
        {"role": "user", "content": text("Q?"), "tools": [{"type": "function", "function": FUNCTION}]},
        {"role": "assistant", "content": [], "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": text('{"sum": 1}')},
        {"role": "assistant", "content": text("G")},
    ]
    assert not splits.warnings


def test_a_call_keeps_its_own_nulls_and_gets_none_from_parquet(read, tmp_path):
    def rows(*given):
        calls = ([{"function": {"name": "add", "arguments": each}}] for each in given)
        return [{"messages": [ASKED | {"tool_calls": None}, GOOD | {"tool_calls": own}]} for own in calls]

    def arguments(splits):
        return [each.messages[1]["tool_calls"][0]["function"]["arguments"] for each in splits.train]

    pq.write_table(pa.Table.from_pylist(rows({"a": 1}, {"b": 2})), tmp_path / "t.parquet")
    assert arguments(load(tmp_path / "t.parquet", prompts=True)) == [{"a": 1}, {"b": 2}]
    assert arguments(read(*rows({"a": None}))) == [{"a": None}]


def test_a_column_of_other_tools_is_only_named_and_literal_rows_have_no_tools_or_reasoning(read):
    splits = read({"question": "Q?", "answer": "G", "tools": ["hammer"]})
    assert (splits.train[0].chat, "the column 'tools'" in splits.warnings[0]) == ("", True)
    row = {"messages": [ASKED, GOOD | {"reasoning": "Hm."}], "tools": [FUNCTION]}
    assert read(row, literal_rows=True).train[0].messages == read({"messages": [ASKED, GOOD]}).train[0].messages
