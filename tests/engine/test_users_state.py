"""Whatever training changes is in the checkpoint: a resumed run ends where a plain PyTorch loop does."""

import copy

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from samestep.engine import start_run
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions
from tests.engine.habits import Regression, assert_same_weights, fit, loader, plain_loop, sgd
from tests.engine.test_launches import FSDP
from tests.support.processes import Job
from tests.support.runs import logged


class WithTeacher(Regression):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def begin_step(self, step, total):
        for slow, fast in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)

    def forward(self, batch):
        return {"loss": super().forward(batch)["loss"] + (self.teacher(batch[0]) - self.body(batch[0])).square().mean()}


class WithExtraState(Regression):
    notes = None

    def begin_step(self, step, total):
        self.notes = {"weight": 0.9 * (self.notes or {"weight": 2.0})["weight"]}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def forward(self, batch):
        return {"loss": self.notes["weight"] * super().forward(batch)["loss"]}


class Thawing(Regression):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)
        self.optimizer = None  # if set, the thawed layer joins it as a new group

    def begin_step(self, step, total):
        if step == 3:
            self.body.requires_grad_(True)
            if self.optimizer:
                self.optimizer.add_param_group({"params": self.body.parameters(), "lr": 0.03})
        if step == 9:
            self.head.bias.requires_grad_(False)


class WithSharedBuffers(Regression):
    def __init__(self):
        super().__init__()
        scale = torch.ones((), dtype=torch.float64)
        self.body.register_buffer("scale", scale)
        self.head.register_buffer("scale", scale)
        self.register_buffer("expanded", torch.arange(3.0).expand(4, 3))

    def begin_step(self, step, total):
        self.body.scale.mul_(0.9)

    def forward(self, batch):
        return {"loss": self.head.scale * super().forward(batch)["loss"]}


class WithUnusedLayer(Regression):
    def __init__(self):
        super().__init__()
        self.unused, self.rare = nn.Linear(2, 2).double(), nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, batch):
        outputs, is_rare = super().forward(batch), batch[2] == 5
        if is_rare.any():
            outputs["rare_loss"] = (self.rare.square() * is_rare).mean()
            outputs["loss"] = outputs["loss"] + outputs["rare_loss"]
        return outputs


class WithSparseEmbedding(Regression):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 3, sparse=True).double()

    def predict_from(self, batch):
        return self.predict(batch[0] + self.table(batch[2] % 7))

    def forward(self, batch):
        return {"loss": (self.predict_from(batch) - batch[1]).square().mean()}


class CountingSgd(torch.optim.Optimizer):
    """Keeps state in its groups, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "k": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["k"] * parameter.grad


def outside_parameter():
    model, scale = Regression(), nn.Parameter(torch.ones(1, dtype=torch.float64))
    predict = model.predict
    model.predict = lambda x: predict(x) * scale
    return model, [torch.optim.Adam([*model.parameters(), scale], lr=0.05)]


def new_group():
    model = Thawing()
    model.optimizer = torch.optim.Adam(model.head.parameters(), lr=0.05)
    return model, [model.optimizer]


def sparse_embedding():
    model = WithSparseEmbedding()
    dense = [*model.body.parameters(), *model.head.parameters()]
    return model, [torch.optim.Adam(dense, lr=0.05), torch.optim.SparseAdam(list(model.table.parameters()), lr=0.05)]


def built(kind, optimizer=sgd):
    return lambda: ((model := kind()), [optimizer(model)])


SCRIPTS = {
    "ema teacher": built(WithTeacher),
    "extra state": built(WithExtraState),
    "thawing": built(Thawing),
    "new group": new_group,
    "shared buffers": built(WithSharedBuffers),
    "unused layer": built(WithUnusedLayer),
    "sparse embedding": sparse_embedding,
    "sparse embedding with sgd": built(WithSparseEmbedding, lambda model: torch.optim.SGD(model.parameters(), lr=0.1)),
    "state in groups": built(Regression, lambda model: CountingSgd(model.parameters())),
    "float32 state": built(Regression, lambda model: torch.optim.NAdam(model.parameters(), lr=0.05)),
    "outside parameter": outside_parameter,
}


def crash_resume_and_compare(folder, name, tolerance, **options):
    for crash_after in (2, 5, 10, None):
        model, optimizers = SCRIPTS[name]()
        optimizer = optimizers if len(optimizers) > 1 else optimizers[0]
        fit(folder, model, optimizer, crash_after=crash_after, batch_size=4, **options)
    expected, optimizers = SCRIPTS[name]()
    losses = plain_loop(expected, optimizers, 2 * list(loader()))
    assert list(logged(folder, "train/loss").values()) == pytest.approx(losses, rel=1e-12)
    assert_same_weights(model, expected, tolerance)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "unused layer"])
def test_a_resumed_run_ends_where_a_plain_loop_does(tmp_path, name):
    crash_resume_and_compare(tmp_path, name, tolerance=1e-15 if "sparse" in name else 0.0)


def on_two_processes(folder):
    for name in sorted(SCRIPTS.keys() - {"float32 state", "state in groups"}):
        print(f"Script: {name}", flush=True)
        prepare = name not in ("sparse embedding", "new group", "shared buffers")
        crash_resume_and_compare(folder / name, name, 1e-12, micro_batch_size=1, prepare=prepare, save_every=2)


@pytest.mark.slow
def test_and_so_it_does_on_two_processes_with_a_plain_accelerator(tmp_path):
    Job(on_two_processes, tmp_path, processes=2).finish()
    rare = logged(tmp_path / "unused layer", "train/rare_loss")  # from one example, and so from one process
    assert (list(rare), rare[2]) == ([2, 8], 0.25)


def under_fsdp(folder):
    accelerator, _ = start_run(TrainOptions(checkpoint_dir=str(folder / "start")))
    # AdamW would decay an unused parameter that had a gradient of zeros.
    scripts = SCRIPTS | {
        "unused layer": built(WithUnusedLayer, lambda model: torch.optim.AdamW(model.parameters(), 0.05))
    }
    for name in ("ema teacher", "extra state", "thawing", "new group", "unused layer"):
        for crash_after in (5, None):
            model, (optimizer,) = scripts[name]()
            options = {"batch_size": 4, "micro_batch_size": 1, "save_every": 5, "accelerator": accelerator}
            fit(folder / name, model, optimizer, crash_after=crash_after, **options)
        expected, optimizers = scripts[name]()
        plain_loop(expected, optimizers, 2 * list(loader()))
        found = {key: each.full_tensor() for key, each in model.named_parameters()}
        torch.testing.assert_close(found, dict(expected.named_parameters()), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_and_under_fsdp(tmp_path):
    Job(under_fsdp, tmp_path, processes=2, env=FSDP).finish()


def test_8_bit_optimizer_state_stays_8_bit(tmp_path):
    from bitsandbytes.optim import AdamW8bit

    def script():
        model = Regression().float()
        return model, AdamW8bit(model.parameters(), lr=0.05, min_8bit_size=1)

    batches = [[each.float() for each in batch] for batch in loader()]
    train = torch.utils.data.DataLoader([[each.float() for each in example] for example in loader().dataset], 4)
    for crash_after in (3, None):
        model, optimizer = script()
        fit(tmp_path, model, optimizer, train, crash_after=crash_after)
    assert optimizer.state[model.body.weight]["state1"].dtype == torch.uint8
    expected, optimizer = script()
    plain_loop(expected, [optimizer], 2 * batches)
    assert_same_weights(model, expected)


def test_a_changed_setting_of_the_optimizer_is_used_and_named(tmp_path, capsys):
    fit(tmp_path, Regression(), crash_after=3)
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
    fit(tmp_path, model, optimizer)
    assert optimizer.param_groups[0]["momentum"] == 0.8
    assert "momentum was 0.5 and is now 0.8" in capsys.readouterr().out


def test_a_stock_load_state_opens_a_checkpoint(tmp_path):
    def script():
        model = Regression()
        model.head.bias.requires_grad_(False)
        groups = [{"params": [model.head.weight], "lr": 0.02}, {"params": model.body.parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.05)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)

    model, optimizer, scheduler = script()
    fit(tmp_path, model, optimizer, more={"scheduler": scheduler})
    accelerator = Accelerator(cpu=True)
    loaded, loaded_optimizer, loaded_scheduler = accelerator.prepare(*script())
    accelerator.load_state(tmp_path / "checkpoints" / "step-00000012", strict=False)
    assert_same_weights(loaded, model)
    torch.testing.assert_close(loaded_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert loaded_scheduler.get_last_lr() == [group["lr"] for group in loaded_optimizer.param_groups] == [0.005, 0.0125]
    saved = torch.load(tmp_path / "checkpoints" / "step-00000012" / "optimizer.bin")
    assert [group["params"] for group in saved["param_groups"]] == [["head.weight"], ["body.weight", "body.bias"]]


class WithOpaqueState(Regression):
    def get_extra_state(self):
        return Crate()


class Crate:
    pass


def frozen_bias():
    model = Regression()
    model.head.bias.requires_grad_(False)
    return model, sgd(model)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda: ((model := Regression()), torch.optim.Adam(model.parameters(), lr=0.1)), "was SGD and is now Adam"),
        (lambda: ((model := Regression()), sgd(model.head)), "only one of the two trains body.bias"),
        (lambda: ((model := Regression()), torch.optim.LBFGS(model.parameters())), "LBFGS.step needs a closure"),
        (lambda: ((model := WithOpaqueState()), sgd(model)), r"WithOpaqueState.get_extra_state\(\)"),
        (frozen_bias, "it began with other parameters frozen"),
    ],
)
def test_what_cannot_be_resumed_is_refused_by_name(tmp_path, script, message):
    fit(tmp_path, Regression(), crash_after=3)
    with pytest.raises(UserError, match=message):
        fit(tmp_path, *script())


def test_a_parameter_that_no_optimizer_holds_does_not_swell_the_gradient_norm(tmp_path):
    model, expected = Regression(), Regression()
    fit(tmp_path, model, sgd(model.head), clip_gradient=0.1)
    plain_loop(expected, [sgd(expected.head)], 2 * list(loader()), clip=0.1)
    assert_same_weights(model, expected, 1e-12)
