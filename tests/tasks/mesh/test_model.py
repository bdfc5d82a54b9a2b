import math
from argparse import Namespace

import numpy as np
import pytest
import torch
import transformers
from accelerate.utils import send_to_device
from scipy.spatial import cKDTree
from transformers import AutoModelForCausalLM, OPTConfig, OPTForCausalLM

import samestep
from samestep.tasks.common.towers.text import encode_tokens, word_tokenizer
from samestep.tasks.mesh.building import build_model
from samestep.tasks.mesh.data import IGNORED, Example
from samestep.tasks.mesh.distances import chamfer_distances, surface_points
from samestep.tasks.mesh.generation.evaluation import set_scores
from samestep.tasks.mesh.generation.sampling import Sampling, choose, sample_batch
from samestep.tasks.mesh.primitives import primitive
from samestep.tasks.mesh.render import render
from samestep.tasks.mesh.saving import open_model
from samestep.tasks.mesh.tokenization.grid import to_grid
from samestep.tasks.mesh.tokenization.walks import encode
from samestep.train.mesh import Options
from samestep.utils.errors import UserError
from samestep.utils.options.parsing import parse_options

KINDS = [
    {"tokenization": "compact", "architecture": "llama", "text_model": "bytes"},
    {"tokenization": "meshxl", "architecture": "opt"},
]


def tiny(**changes):
    torch.manual_seed(0)
    model = build_model(Options(**{"width": 16, "layers": 2, "heads": 2, "text_queries": 3} | changes)).eval()
    for parameter in model.parameters():  # large enough for attention to matter
        if parameter.ndim > 1 and parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def mesh(shape):
    vertices, faces = primitive(shape)
    return to_grid(vertices[faces])


def examples(tokenization, shapes=("box", "cone", "pyramid")):
    return [Example(*encode(mesh(shape), tokenization), len(mesh(shape)), shape) for shape in shapes]


def plain_loss(decoder, batch):
    """transformers' own loss, on rows padded to the longest."""
    rows = [torch.from_numpy(example.tokens) for example in batch]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return decoder(input_ids=labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss


@pytest.mark.parametrize("architecture", ["llama", "opt"])
def test_a_packed_row_gives_the_loss_and_gradient_of_transformers_on_padded_rows(architecture):
    model, batch = tiny(tokenization="meshxl", architecture=architecture), examples("meshxl")
    plain = AutoModelForCausalLM.from_config(type(model.decoder.config)(**model.decoder.config.to_diff_dict()))
    assert plain.config._attn_implementation == "sdpa"
    plain.load_state_dict(model.decoder.state_dict())
    ours, theirs = model(model.packer(batch))["loss"], plain_loss(plain.eval(), batch)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *map(torch.autograd.grad, (ours, theirs), ([*model.parameters()], [*plain.parameters()]))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_reading_one_token_at_a_time_gives_the_logits_of_the_packed_row(kind):
    """So no mesh attends to another or to its own future, and the cache is right."""
    model, batch = tiny(**kind), examples(kind["tokenization"])
    packed, alone = model.packer(batch), []
    with torch.no_grad():
        for tokens, context, _, text in batch:
            cache = None
            for token, row in zip(torch.from_numpy(tokens), torch.from_numpy(context), strict=False):
                logits, cache = model.advance(token[None, None], row[None, None], cache, [text])
                alone.append(logits[0])
        together = model.logits(packed)[packed["targets"] != IGNORED]
    torch.testing.assert_close(together, torch.stack(alone), atol=1e-4, rtol=1e-4)
    assert model.count(packed) == len(alone) > len(packed["tokens"]) - 64 - 3 * model.packer.prefix


@pytest.mark.slow
def test_compiled_blocks_serve_every_length_with_one_graph_and_the_same_gradient():
    model, graphs = tiny(layers=1).train(), []
    batches = [model.packer(examples("compact", ["box", "cone"] * count)) for count in (2, 3, 5)]

    def gradients():
        return [torch.autograd.grad(model(batch)["loss"], [*model.parameters()]) for batch in batches]

    expected = gradients()
    for block in model.compile_targets():
        block.compile(dynamic=True, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(gradients(), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_micro_batch_never_waits_for_the_device(kind):
    """The meta device holds no values, so reading one back raises."""
    model = tiny(**kind).train().to("meta")
    batch = send_to_device(model.packer(examples(kind["tokenization"])), "meta")
    model(batch)["loss"].backward()
    assert model.count(batch) > 0 and all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_acts_only_in_training(kind):
    model = tiny(**kind, dropout=0.5)
    batch = model.packer(examples(kind["tokenization"]))
    assert model(batch)["loss"] == tiny(**kind)(batch)["loss"] != model.train()(batch)["loss"]


@pytest.mark.parametrize("kind", KINDS)
def test_even_an_untrained_model_draws_whole_faces_whatever_the_batch(kind):
    model, sampling = tiny(**kind).double(), Sampling(max_faces=6, top_k=0, top_p=1.0)
    together = sample_batch(model, range(5), sampling)
    assert all(1 <= len(sample.faces) <= 6 for sample in together)
    assert len({sample.faces.tobytes() for sample in together}) == 5
    assert np.array_equal(sample_batch(model, [3], sampling)[0].faces, together[3].faces)


@pytest.mark.parametrize("kind", KINDS)
def test_a_completion_holds_every_face_of_the_part(kind):
    part = mesh("house")[[0, 1, 2, 13]]
    for sample in sample_batch(tiny(**kind), range(4), Sampling(max_faces=9), part=part):
        assert set(map(tuple, part)) < set(map(tuple, sample.faces)) and len(sample.faces) <= 9


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.1, 0.4, 0, 0.3, 0.2]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_top_k_top_p_and_temperature_say(changes, expected):
    logits, uniform = np.tile(np.log([1, 4, 50, 3, 2]), (1000, 1)), (np.arange(1000) + 0.5) / 1000
    chosen = choose(logits, np.arange(5) != 2, uniform, Sampling(1, **{"top_p": 1.0} | changes))
    assert np.bincount(chosen, minlength=5) / 1000 == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("norm_first", [True, False])
def test_weights_in_meshxls_layout_give_the_loss_that_they_give_in_transformers(tmp_path, norm_first):
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 24, "num_hidden_layers": 2, "init_std": 0.2}
    config = OPTConfig(vocab_size=131, num_attention_heads=4, do_layer_norm_before=norm_first, **sizes)
    theirs = OPTForCausalLM(config).eval()
    weights = {f"transformer.{name}": value for name, value in theirs.state_dict().items()}
    torch.save({"model": weights, "args": Namespace(lr=1)} if norm_first else weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="num_attention_heads"):
        open_model(tmp_path)
    config.to_json_file(tmp_path / "config.json")
    model, batch = open_model(tmp_path), examples("meshxl")
    torch.testing.assert_close(model(model.packer(batch))["loss"], plain_loss(theirs, batch))
    with pytest.raises(UserError, match="--max_faces 227"):  # (2,048 positions - 2) // 9
        model.check_room(228)


@pytest.mark.parametrize(("size", "width", "layers"), [("125m", 768, 12), ("350m", 1024, 24), ("1.3b", 2048, 24)])
def test_the_recipes_build_meshxls_decoders(size, width, layers):
    with torch.device("meta"):
        model = build_model(parse_options(Options, ["--config", f"recipes/mesh_{size}.yaml", "--train_data", "x"]))
    expected = layers * (12 * width**2 + 13 * width) + (131 + 8194 + 2) * width
    assert sum(parameter.numel() for parameter in model.parameters()) == expected


def test_a_pretrained_text_encoder_stays_frozen_and_is_saved_with_the_model(tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "box", "cone"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path / "bert")
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    model, batch = tiny(text_model=str(tmp_path / "bert")).train(), examples("compact")
    loss = model(model.packer(batch))["loss"]
    loss.backward()
    assert model.prompter.queries.grad.any() and all(p.grad is None for p in model.prompter.encoder.parameters())
    assert loss != model(model.packer([example._replace(text="box") for example in batch]))["loss"]
    (tmp_path / "saved").mkdir()
    model.export(tmp_path / "saved")
    (tmp_path / "bert").rename(tmp_path / "gone")
    loaded = samestep.load(tmp_path / "saved")
    torch.testing.assert_close(loaded(loaded.packer(batch))["loss"], loss)


def test_chamfer_distances_match_a_kd_tree():
    clouds = np.random.default_rng(0).normal(size=(4, 50, 3))
    one_way = np.array([[(cKDTree(b).query(a)[0] ** 2).mean() for b in clouds] for a in clouds])
    assert chamfer_distances(torch.from_numpy(clouds)) == pytest.approx(one_way + one_way.T)


def test_cov_mmd_and_1nna_match_a_count_by_hand():
    places = np.array([0, 1, 10, 3, 11, 30.0])  # three samples, then three references
    scores = set_scores(np.abs(places[:, None] - places), samples=3)
    assert scores == pytest.approx({"cov": 2 / 3, "mmd": (2 + 1 + 20) / 3, "1nna": 3 / 6})


def test_surface_points_are_spread_by_area():
    small = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0.0]])
    points = surface_points(np.stack([small, small * math.sqrt(3) + [0, 0, 1]]), 4000, np.random.default_rng(0))
    assert points[:, 2].mean() == pytest.approx(0.75, abs=0.03)


def test_a_render_shows_the_nearest_face_and_which_way_it_faces():
    vertices, faces = primitive("box")
    for corners, outward in ((vertices[faces], True), (vertices[faces[:, ::-1]], False)):
        pixels = np.asarray(render(corners, 48)).astype(int)
        blue, orange = (pixels[..., 2] > pixels[..., 0]).mean(), (pixels[..., 2] < pixels[..., 0]).mean()
        assert (blue > 0.4 and orange < 0.005) if outward else (orange > 0.4 and blue < 0.005)


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "GPT2Model", "T5EncoderModel"])
def test_a_frozen_text_model_reads_each_prompt_as_it_would_alone(kind, tmp_path):
    tokenizer, cls = word_tokenizer(["a tall box"]), getattr(transformers, kind)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    network = cls(cls.config_class(**sizes)).eval()
    network.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    tiny(text_model=str(tmp_path / "base")).export(tmp_path)
    prompter, texts = samestep.load(tmp_path).prompter, ["box", "a tall " * 50, "", "a box"]
    hidden, mask = encode_tokens(prompter.encoder, prompter.tokenizing(texts))
    for text, states, present in zip(texts, hidden, mask, strict=True):
        alone = network.base_model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]
        torch.testing.assert_close(states[present], alone, atol=1e-4, rtol=1e-4)
