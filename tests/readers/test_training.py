"""The readers' promises, kept through `samestep train contrastive`."""

import csv
import shutil

import pytest

from samestep.cli import main
from samestep.readers.image_text.streaming.streams import Stream
from tests.cases.contrastive import write_towers
from tests.readers import formats
from tests.readers.formats import pairs
from tests.support.processes import samestep
from tests.support.runs import assert_identical, assert_same_steps, logged

PAIRS = pairs(20)
FAULTY = [*PAIRS[:18], PAIRS[18]._replace(name="=cut.jpg", data=PAIRS[18].data[:-99]), PAIRS[19]._replace(text="")]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    write_towers(folder)
    val = formats.metadata_csv(folder / "val", pairs(4, 30))

    def words(data, run, *more):
        towers = ["--image_model", folder / "vit", "--text_model", folder / "bert", "--embed_dim", 8]
        flags = ["--train_data", data, "--val_data", val, "--checkpoint_dir", run, "--batch_size", 6, "--log_every", 1]
        return list(map(str, ["train", "contrastive", *towers, *flags, "--max_steps", 2, *more]))

    return words


def skipped(run):
    with (run / "skipped.csv").open() as file:
        return list(csv.DictReader(file))


def refusal(words, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert stopped.value.code == 2
    return capsys.readouterr().err


@pytest.mark.slow
def test_every_format_trains_to_the_same_losses(words, tmp_path):
    losses = []
    for format in formats.FORMATS:
        folder = tmp_path / format.__name__
        main(words(format(folder / "data", PAIRS), folder / "run"))
        losses.append(logged(folder / "run", "train/loss"))
    assert len(losses[0]) == 2
    assert losses == [losses[0]] * len(formats.FORMATS)


def test_bad_examples_are_listed_and_counted_and_change_no_step(words, tmp_path, capsys):
    data = formats.metadata_csv(tmp_path / "faulty", FAULTY)
    main(words(data, tmp_path / "run"))
    assert "2 examples were left out" in capsys.readouterr().out.partition("Results")[2]
    cut, empty = skipped(tmp_path / "run")
    assert (cut["file"], cut["row"], empty["row"]) == (str(data / "metadata.csv"), "20", "21")
    assert cut["reason"].startswith("'=cut.jpg is cut off")
    assert empty["reason"] == "019.jpg has an empty caption"

    main(words(formats.metadata_csv(tmp_path / "clean", PAIRS[:18]), tmp_path / "without"))
    assert_identical(tmp_path / "run", tmp_path / "without")
    samestep(*words(data, tmp_path / "two", "--num_workers", 1), processes=2).finish()
    assert skipped(tmp_path / "two") == [cut, empty]
    assert_same_steps(tmp_path / "two", tmp_path / "run", 1e-4)


def test_bad_data_stops_the_run_before_any_model_loads(words, tmp_path, capsys):
    data, absent = formats.metadata_csv(tmp_path / "data", FAULTY), ["--image_model", tmp_path / "absent"]
    message = refusal(words(data, tmp_path / "run", *absent, "--max_bad_fraction", 0.09), capsys)
    assert "2 of 20 examples" in message and "--max_bad_fraction 0.09" in message
    assert len(skipped(tmp_path / "run")) == 2
    assert "Did you mean text?" in refusal(words(data, tmp_path / "run", *absent, "--text_column", "texd"), capsys)


def test_overlap_and_cut_captions_are_warned_of(words, tmp_path, capsys):
    data = formats.text_files(tmp_path / "data", [*pairs(5, 10), pairs(1, 30)[0]._replace(text="very " * 40)])
    main(words(data, tmp_path / "run"))
    out = capsys.readouterr().out
    assert "warning: 1 of 4 validation images also occur in the training data" in out
    assert "warning: 1 of 6 training captions are cut to the limit of 32 tokens" in out


@pytest.mark.parametrize(
    "format", [formats.compressed_shards, pytest.param(formats.metadata_csv, marks=pytest.mark.slow)]
)
def test_a_resumed_stream_neither_repeats_nor_loses_an_example(words, tmp_path, monkeypatch, format):
    data, whole = format(tmp_path / "data", FAULTY), tmp_path / "whole"
    flags = ["--streaming", "--shuffle_buffer", 5, "--max_steps", 6, "--save_every", 1, "--keep_checkpoints", 0]
    flags += ["--batch_size", 7, "--max_bad_fraction", 0.2, "--num_workers", 0]
    seen, fetch = [], Stream.__getitem__

    def spy(stream, record):
        seen.append(str(record))
        return fetch(stream, record)

    monkeypatch.setattr(Stream, "__getitem__", spy)
    main(words(data, whole, *flags))
    order = seen.copy()
    assert len(set(order[:20])) == 20 and sorted(order[:20]) == sorted(order[20:])
    assert sorted(row["row"] for row in skipped(whole)) == (
        ["20", "21"] if format is formats.metadata_csv else ["1", "2"]
    )

    def stopped_after_step_2(name):
        shutil.copytree(whole, tmp_path / name, ignore=shutil.ignore_patterns("step-*[3-6]", "results.json", "model"))
        return words(data, tmp_path / name, *flags)

    seen.clear()
    main(stopped_after_step_2("one"))
    assert seen == order[14:]
    assert_identical(tmp_path / "one", whole)
    samestep(*stopped_after_step_2("two"), "--num_workers", 1, "--micro_batch_size", 2, processes=2).finish()
    assert_same_steps(tmp_path / "two", whole, 1e-4)
    assert skipped(tmp_path / "two") == skipped(tmp_path / "one") == skipped(whole)


def test_a_stream_with_too_many_bad_examples_stops(words, tmp_path, capsys):
    flags = ["--streaming", "--max_steps", 8, "--max_bad_fraction", 0.05]
    message = refusal(words(formats.shards(tmp_path / "data", FAULTY), tmp_path / "run", *flags), capsys)
    assert "2 of 20 examples so far" in message
