"""Comparing run folders."""

import json

import pytest
import torch
from safetensors.torch import load_file


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def logged(folder, name):
    return {line["step"]: line[name] for line in lines(folder) if name in line}


def tensors(folder):
    files = sorted(folder.rglob("*.safetensors"))
    assert files
    return {f"{path.relative_to(folder)} {name}": each for path in files for name, each in load_file(path).items()}


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def assert_identical(folder, reference):
    assert lines(folder) == lines(reference)
    assert (folder / "results.json").read_text() == (reference / "results.json").read_text()
    for model in ("model", "best"):
        torch.testing.assert_close(tensors(folder / model), tensors(reference / model), rtol=0, atol=0)


def assert_same_steps(folder, reference, tolerance):
    for name in ("train/loss", "train/grad_norm", "train/lr", "val/loss"):
        found, expected = (
            {step: value for step, value in logged(each, name).items() if value is not None}
            for each in (folder, reference)
        )
        assert expected, name
        assert found == pytest.approx(expected, rel=tolerance), name
