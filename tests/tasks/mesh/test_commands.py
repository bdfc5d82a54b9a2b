import csv
import json
import math
import random

import numpy as np
import pytest
import torch
import trimesh
from accelerate.state import AcceleratorState
from transformers import OPTConfig, OPTForCausalLM

import samestep
from samestep import cli
from samestep.readers.mesh.files import read_mesh, write_mesh
from samestep.tasks.mesh.augment import turn
from samestep.tasks.mesh.data import MeshDataset
from samestep.tasks.mesh.generation.evaluation import copy_share
from samestep.tasks.mesh.primitives import primitive, write_primitives
from samestep.tasks.mesh.tokenization.grid import order, to_grid
from samestep.tasks.mesh.tokenization.walks import encode
from samestep.train.mesh import Options
from tests.support.meshes import decode, read_meshes

SMALL = "--width 32 --layers 1 --heads 2 --max_faces 13 --sheet_samples 2 --eval_every_iteration 1000"


def run(*words):
    AcceleratorState._reset_state(reset_partial_state=True)
    cli.main(" ".join(map(str, words)).split())


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        run(*words)
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that has learned one box and one pyramid by heart, from a folder that also holds unusable files."""
    root = tmp_path_factory.mktemp("mesh")
    (root / "data").mkdir()
    rows = ["file_name,text,split"]
    splits = {"box": "train", "pyramid": "train", "cylinder": "train"}
    shapes = [*((shape, split, 1.0) for shape, split in splits.items()), ("box", "val", 2.0), ("diamond", "val", 1.0)]
    for shape, split, height in [*shapes, ("pyramid", "test", 3.0)]:
        write_mesh(root / "data" / f"{shape}-{split}.obj", *primitive(shape, height))
        rows.append(f"{shape}-{split}.obj,{shape},{split}")
    (root / "data" / "metadata.csv").write_text("\n".join(rows))
    (root / "data" / "cloud.obj").write_text("v 0 0 0\n")
    run(
        f"train mesh --train_data {root}/data --checkpoint_dir {root}/run {SMALL} --max_bad_fraction 0.2",
        "--text_model bytes --text_queries 2 --text_dropout 0 --no_turn --stretch 0 --batch_size 2",
        "--max_steps 150 --lr 4e-3 --final_lr 4e-3 --save_every_epochs 0 --quality_samples 2 --quality_points 32",
    )
    return root


def test_bits_per_face_is_the_code_length_of_all_tokens_over_all_faces(trained):
    model, bits, count = samestep.load(trained / "run"), 0.0, 0
    for shape in ("box", "diamond"):
        tokens, context = map(
            torch.from_numpy, encode(to_grid(read_mesh(trained / f"data/{shape}-val.obj")), "compact")
        )
        cache = None
        for token, row, following in zip(tokens, context, tokens[1:], strict=False):
            logits, cache = model.advance(token[None, None], row[None, None], cache, [shape])
            bits, count = bits - math.log2(logits[0].softmax(0)[following].item()), count + 1
    results = json.loads((trained / "run" / "results.json").read_text())
    assert results["val/bits_per_face"] == pytest.approx(bits / (12 + 8), rel=1e-4)
    assert results["val/perplexity"] == pytest.approx(2 ** (bits / count), rel=1e-4)
    assert {"val/cov", "val/mmd", "val/1nna", "test/bits_per_face"} <= results.keys()
    assert results["test/copy_share"] == 1  # asked for a pyramid, it recites the one that it knows


def test_a_run_lists_what_it_left_out_and_draws_samples(trained):
    with (trained / "run" / "skipped.csv").open() as file:
        reasons = {row["file"]: row["reason"] for row in csv.DictReader(file)}
    assert reasons.keys() == {"cylinder-train.obj", "cloud.obj"} and "--max_faces 13" in reasons["cylinder-train.obj"]
    assert (trained / "run" / "pictures" / "val_samples.png").exists()


@pytest.mark.parametrize(("shape", "suffix", "vertices"), [("box", "obj", 8), ("pyramid", "glb", 5)])
def test_sample_writes_the_welded_solid_that_the_prompt_names(trained, tmp_path, shape, suffix, vertices):
    run("sample", trained / "run", f"--count 3 --batch_size 2 --out {tmp_path} --prompt {shape} --format {suffix}")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"sample-000{n}.{suffix}" for n in range(3)] + [
        "sheet.png"
    ]
    mesh = trimesh.load_mesh(tmp_path / f"sample-0002.{suffix}", process=False)
    assert len(mesh.vertices) == vertices and mesh.is_volume


def test_sampling_again_keeps_the_earlier_files(trained, tmp_path):
    (tmp_path / "sample-0000.obj").write_text("edited")
    run("sample", trained / "run", f"--count 1 --out {tmp_path}")
    assert (tmp_path / "sample-0000.obj").read_text() == "edited" and (tmp_path / "sample-0001.obj").exists()


def test_a_part_is_completed_in_its_own_units_and_place(trained, tmp_path):
    vertices, faces = primitive("box")
    write_mesh(tmp_path / "part.obj", 10 * vertices + 100, faces[:-2])
    run("sample", trained / "run", f"--count 1 --out {tmp_path} --prompt box --complete {tmp_path}/part.obj")
    mesh = trimesh.load_mesh(tmp_path / "sample-0000.obj", process=False)
    assert mesh.is_volume and mesh.bounds == pytest.approx(trimesh.load_mesh(tmp_path / "part.obj").bounds, abs=0.1)


def test_a_part_cut_from_a_sample_keeps_its_exact_coordinates(trained, tmp_path):
    run("sample", trained / "run", f"--count 1 --out {tmp_path} --prompt box")
    whole = trimesh.load_mesh(tmp_path / "sample-0000.obj", process=False)
    write_mesh(tmp_path / "part.obj", whole.vertices, whole.faces[:1])
    run("sample", trained / "run", f"--count 1 --out {tmp_path} --prompt box --complete {tmp_path}/part.obj")
    assert whole.triangles[0].tolist() in read_mesh(tmp_path / "sample-0001.obj").tolist()


def test_bad_requests_name_their_mend(trained, tmp_path, capsys):
    sample = ("sample", trained / "run", "--out", tmp_path)
    assert "--part_fraction" in refusal(capsys, *sample, "--complete", trained / "data/cylinder-train.obj")
    assert "point cloud" in refusal(capsys, *sample, "--complete", trained / "data/cloud.obj")
    train = f"train mesh --checkpoint_dir {tmp_path}/run {SMALL} --train_data"
    assert "--max_bad_fraction" in refusal(capsys, train, trained / "data")
    assert "over --max_faces 13" in refusal(capsys, train, trained / "data/cylinder-train.obj")
    assert "needs texts" in refusal(capsys, train, trained / "data/box-train.obj", "--text_model bytes")


def test_a_meshxl_checkpoint_can_be_scored_trained_further_and_sampled(tmp_path):
    config = OPTConfig(vocab_size=131, hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2)
    decoder = OPTForCausalLM(config).eval()
    (folder := tmp_path / "meshxl").mkdir()
    config.to_json_file(folder / "config.json")
    torch.save({f"transformer.{k}": v for k, v in decoder.state_dict().items()}, folder / "pytorch_model.bin")
    write_mesh(box := tmp_path / "box.obj", *primitive("box"))
    tokens = torch.from_numpy(encode(to_grid(read_mesh(box)), "meshxl")[0])[None]
    loss = decoder(input_ids=tokens, labels=tokens).loss.item()

    train = f"train mesh {SMALL} --checkpoint_dir {tmp_path}"
    run(f"{train}/scored --test_only --test_ckpt {folder} --test_data {box}")
    assert json.loads((tmp_path / "scored/results.json").read_text())["test/loss"] == pytest.approx(loss, rel=1e-5)
    run(f"{train}/run --pretrained_weights {folder} --train_data {box} --max_steps 1 --no_turn --stretch 0")
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert (
        first["train/loss"] == pytest.approx(loss, rel=1e-5)
        and samestep.load(tmp_path / "run").tokenization == "meshxl"
    )
    run("sample", folder, f"--count 1 --max_faces 3 --out {tmp_path}/samples")
    assert 1 <= len(read_mesh(tmp_path / "samples/sample-0000.obj")) <= 3


def test_copies_of_a_mesh_are_held_out_together(tmp_path, capsys):
    write_primitives(tmp_path / "data" / "a", 6)
    write_primitives(tmp_path / "data" / "b", 6)
    flags = f"{SMALL} --max_faces 28 --max_steps 1 --val_fraction 0.34 --sheet_samples 0"
    run(f"train mesh --train_data {tmp_path}/data --checkpoint_dir {tmp_path}/run {flags}")
    out = capsys.readouterr().out
    assert "8 training meshes\n  4 validation meshes" in out and "also occur" not in out


def test_augmented_meshes_are_ordered_again_and_turned_copies_count_as_copies(tmp_path):
    vertices, faces = primitive("pyramid")
    write_mesh(tmp_path / "a.obj", vertices @ np.array([[1, 0, 0], [0.3, 1, 0.1], [0, 0, 2]]), faces)
    meshes, _ = read_meshes(tmp_path)
    random.seed(0)
    dataset = MeshDataset(meshes, "meshxl", Options(stretch=1.0))
    seen = [dataset[0].tokens for _ in range(8)]
    assert len({tokens.tobytes() for tokens in seen}) == 8
    assert all(np.array_equal(encode(order(decode(tokens, "meshxl")), "meshxl")[0], tokens) for tokens in seen)
    mirrored = to_grid(turn(read_mesh(tmp_path / "a.obj"), 3))
    assert copy_share([meshes.faces(0), mirrored, decode(seen[0], "meshxl"), mirrored[1:]], meshes) == 0.5
