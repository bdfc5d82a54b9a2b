"""Dropout masks belong to the example, and not to the micro-batch that it is in."""

import copy
import random
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from samestep.engine import dropout_keys
from tests.engine.habits import Regression, data, fit, loader
from tests.support.processes import Job
from tests.support.runs import logged


class Recording(nn.Module):
    """Keeps the masks of two layers, for each step and example."""

    def __init__(self, p, shape=(6, 500)):
        super().__init__()
        self.weight, self.layer, self.shape, self.masks = nn.Parameter(torch.ones(())), nn.Dropout(p), shape, {}

    def begin_step(self, step, total):
        self.step = step

    def forward(self, batch):
        ones = torch.ones(len(batch[2]), *self.shape)
        outputs = torch.stack([self.layer(ones), self.layer(ones)], 1)
        self.masks |= {(self.step, index): mask for index, mask in zip(batch[2].tolist(), outputs, strict=True)}
        return {"loss": self.weight * outputs.mean()}


def masks(folder, p=0.25, shape=(6, 500), **options):
    """[steps, examples, layers, *shape]"""
    model = Recording(p, shape)
    fit(folder, model, train=loader(8, batch_size=8), max_epoch=3, **options)
    return torch.stack([model.masks[step, index] for step in (1, 2, 3) for index in range(8)]).unflatten(0, (3, 8))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_have_their_rate_and_scale(tmp_path, p):
    found = masks(tmp_path, p)
    assert found.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (found == 0).double().mean() == pytest.approx(p, abs=4 * (p * (1 - p) / found.numel()) ** 0.5)


@pytest.mark.parametrize("shape", [(6, 500), (3, 4, 50, 5), (70_000,)])
def test_masks_are_independent_along_every_axis_and_between_seeds(tmp_path, shape):
    found = torch.stack([masks(tmp_path / str(seed), 0.5, shape, seed=seed) - 1 for seed in (0, 1)])  # of -1 and 1
    for axis, size in enumerate(found.shape):
        for lag in {1, size // 2, min(size - 1, 1 << 16)}:
            products = found.narrow(axis, 0, size - lag) * found.narrow(axis, lag, size - lag)
            assert products.mean().abs() < 4.5 / products.numel() ** 0.5, (axis, lag)


def test_masks_do_not_depend_on_micro_batches_or_padding_and_native_ones_do(tmp_path):
    whole = masks(tmp_path / "whole")
    assert torch.equal(masks(tmp_path / "cut", micro_batch_size=3, batch_size=8), whole)
    assert torch.equal(masks(tmp_path / "padded", shape=(9, 600))[..., :6, :500], whole)
    native = masks(tmp_path / "native", native_dropout=True)
    assert not torch.equal(
        masks(tmp_path / "native cut", native_dropout=True, micro_batch_size=3, batch_size=8), native
    )
    assert functional.dropout is dropout  # torch's own is back


def padded(side):
    def collate(examples):
        rows = [torch.arange(2 + int(index) % 7) + 3 + int(index) for _, _, index in examples]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}

    return collate


class Language(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes, **settings))
        self.head = nn.Linear(16, 1)

    def forward(self, batch):
        mask = batch["attention_mask"]
        positions = {} if mask[:, 0].all() else {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        scores = self.head(self.model(**batch, **positions).last_hidden_state)[..., 0]
        return {"loss": ((scores * mask).sum(1) / mask.sum(1)).square().mean()}


def with_lora():
    import peft

    model = Language("llama", intermediate_size=32, num_key_value_heads=1, attention_dropout=0.2)
    settings = peft.LoraConfig(r=2, lora_dropout=0.3, target_modules="all-linear", init_lora_weights=False)
    peft.inject_adapter_in_model(settings, model.model)
    return model


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        self.model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, drop_path_rate=0.4))
        self.channels = nn.Dropout2d(0.3)

    def forward(self, batch):
        pixels = self.channels((batch[0][:, :, None, None] * torch.arange(64).view(8, 8)).sin())
        return {"loss": (self.model(pixels).pooler_output[:, :1] - batch[1]).square().mean()}


class Handwritten(nn.Module):
    """torch's own transformer layer, its own activation checkpointing, and `dropout` imported by name."""

    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Linear(1, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)

    def forward(self, batch):
        hidden = checkpoint(
            self.layer, dropout(self.embed(batch[0][..., None]), 0.2, self.training), use_reentrant=True
        )
        return {"loss": (hidden[:, 0, :1] - batch[1]).square().mean()}


MODELS = {
    "bert": (lambda: Language("bert", intermediate_size=32), padded("right")),
    "eager attention": (lambda: Language("bert", intermediate_size=32, attn_implementation="eager"), padded("right")),
    "distilbert": (lambda: Language("distilbert", hidden_dim=32), padded("right")),
    "left-padded gpt2": (lambda: Language("gpt2"), padded("left")),
    "opt": (lambda: Language("opt", ffn_dim=32, word_embed_proj_dim=16, attention_dropout=0.1), padded("right")),
    "lora": (with_lora, padded("right")),
    "drop-path": (Vision, default_collate),
    "handwritten": (Handwritten, default_collate),
}


def norms(folder, name, **options):
    build, collate = MODELS[name]
    torch.manual_seed(0)
    model = build().double()
    train = DataLoader(data(16), 8, collate_fn=collate)
    fit(folder, model, torch.optim.SGD(model.parameters(), 0.01), train, batch_size=8, save_every=0, **options)
    return logged(folder, "train/grad_norm")


@pytest.mark.parametrize("name", MODELS)
def test_a_users_model_takes_the_same_step_in_uneven_micro_batches(tmp_path, capsys, name):
    whole = norms(tmp_path / "whole", name)
    cut = norms(tmp_path / "cut", name, micro_batch_size=3, gradient_checkpointing=name != "handwritten")
    assert cut == pytest.approx(whole, rel=1e-5)
    assert "warning" not in capsys.readouterr().out
    assert norms(tmp_path / "reseeded", name, seed=1) != pytest.approx(whole, rel=1e-3)


def compiled(folder, name, backend):
    from torch._dynamo.utils import counters

    compile_module = nn.Module.compile
    nn.Module.compile = lambda module, dynamic, mode: compile_module(module, dynamic=dynamic, backend=backend)
    found = norms(folder / "compiled", name, micro_batch_size=4, compile=True, gradient_checkpointing=name == "lora")
    assert counters["stats"]["unique_graphs"] > 0
    assert found == pytest.approx(norms(folder / "eager", name), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("drop-path", "aot_eager"),
        *((name, "inductor") for name in ("bert", "lora", "handwritten")),
    ],
)
def test_a_compiled_model_draws_the_same_masks(tmp_path, name, backend):
    Job(compiled, tmp_path, name, backend).finish()


def in_a_step(folder, function):
    """What `function` gives in a step of 8 examples."""
    model, found = Regression(), []
    model.register_forward_pre_hook(lambda *_: found.append(function()))
    fit(folder, model, train=loader(8, batch_size=8), max_steps=1)
    return found[0]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_dropout_is_torchs_but_for_a_mask_over_the_keys(tmp_path, causal):
    """With the identity as its values, attention returns its weights."""
    query, key = torch.randn(8, 12, 30, 8, dtype=torch.float64), torch.randn(8, 2, 30, 8, dtype=torch.float64)
    inputs = (query, key, torch.eye(30, dtype=torch.float64).expand(8, 2, -1, -1))
    mask = None if causal else (torch.rand(8, 1, 30, 30) < 0.8).index_fill(2, torch.tensor(29), True)
    settings = {"attn_mask": mask, "is_causal": causal, "enable_gqa": True}
    found = in_a_step(tmp_path, lambda: functional.scaled_dot_product_attention(*inputs, dropout_p=0.2, **settings))
    kept = found[:, :, -1:] != 0  # the last query sees every key
    torch.testing.assert_close(found, functional.scaled_dot_product_attention(*inputs, **settings) * kept / 0.8)
    assert kept.double().mean() == pytest.approx(0.8, abs=4 * (0.16 / kept.numel()) ** 0.5)
    assert not kept[:, 0].equal(kept[:, 1])  # these two heads share their keys and values, and not their mask


def test_each_querys_output_has_the_mean_and_variance_that_torchs_dropout_gives_it(tmp_path):
    """Every example and head has the same inputs, so they are 16,000 draws."""
    inputs = torch.randn(3, 1, 1, 6, 4, generator=torch.Generator().manual_seed(0)).expand(-1, 8, 2000, -1, -1)
    found = in_a_step(tmp_path, lambda: functional.scaled_dot_product_attention(*inputs, dropout_p=0.3))
    expected = functional.scaled_dot_product_attention(*inputs, dropout_p=0.3)
    torch.testing.assert_close(found.mean((0, 1)), expected.mean((0, 1)), rtol=0, atol=0.03)
    torch.testing.assert_close(found.var((0, 1)), expected.var((0, 1)), rtol=0.1, atol=0)


class Packing(Regression):
    """Each example is a sequence of three tokens, in a row of its own or all in one."""

    def __init__(self, packs):
        super().__init__()
        self.packs = packs

    def forward(self, batch):
        tokens = self.body(batch[0][:, None] * torch.arange(1, 4)[:, None])
        positions = torch.arange(3).repeat(len(tokens))[None] if self.packs else None
        with dropout_keys("sequences", positions=positions):
            tokens = dropout(tokens.view(1, -1, 5) if self.packs else tokens, 0.5).view_as(tokens)
        return {"loss": self.head(tokens).square().mean()}


def test_packing_changes_no_mask(tmp_path):
    for packs in (False, True):
        fit(tmp_path / str(packs), Packing(packs))
    assert logged(tmp_path / "True", "train/loss") == logged(tmp_path / "False", "train/loss")


class Noisy(Regression):
    def __init__(self, disturb):
        super().__init__()
        self.disturb = disturb

    def predict(self, x):
        return super().predict(self.disturb(x))


@pytest.mark.parametrize(
    ("disturb", "named"),
    [
        (lambda x: x * torch.tensor([[random.random()] for _ in x]), "random in the model"),
        (lambda x: dropout(x.T, 0.5).T, "dropout on a tensor whose first axis is not the batch in Noisy"),
        (copy.copy, "collate_fn draws"),
    ],
)
def test_randomness_that_cannot_be_keyed_is_named_once(tmp_path, capsys, disturb, named):
    def mixing(examples):
        return default_collate(random.sample(examples, len(examples)))

    train = DataLoader(data(), 4, collate_fn=mixing if "collate" in named else None)
    fit(tmp_path, Noisy(disturb), train=train)
    warnings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]
    assert len(warnings) == 1
    assert named in warnings[0]


def test_dropout_that_is_out_of_the_engines_reach_is_named(tmp_path, capsys):
    fit(tmp_path, Noisy(partial(dropout, p=0.5)))
    assert "torch.nn.functional.dropout, held under another name," in capsys.readouterr().out
