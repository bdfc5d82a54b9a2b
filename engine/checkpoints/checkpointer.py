"""Saving a run's checkpoints when they are due, and loading one."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.format import (
    AVERAGE,
    EXTRA_STATE,
    WEIGHTS,
    check_loadable,
    load_data,
    numbered,
    seal,
)
from samestep.engine.checkpoints.identity import different_run
from samestep.engine.checkpoints.migrations import unfingerprinted_weights
from samestep.engine.checkpoints.model_state import ModelState, frozen_digest, saved_names
from samestep.engine.checkpoints.optimizer_state import OptimizerState
from samestep.engine.checkpoints.shards import split_off_shards, write_shards
from samestep.engine.checkpoints.state import State
from samestep.engine.digests import describe_values
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import failing_together, on_main
from samestep.engine.modules import state_tensors
from samestep.engine.optim.optimizers import Optimizers
from samestep.engine.traits import traits_of
from samestep.utils.errors import UserError
from samestep.utils.files import replacing_folder
from samestep.utils.logger import Logger
from samestep.utils.options import CheckpointOptions


def describe_training(
    module: nn.Module, optimizers: Optimizers, schedulers: Sequence[Any], checkpoint: Path | None
) -> dict[str, Any]:
    """The part of a run's identity that says whether `checkpoint` fits these objects."""
    for scheduler in schedulers:
        check_loadable(f"{type(scheduler).__name__}.state_dict()", scheduler.state_dict())
    saved = unfingerprinted_weights(checkpoint, saved_names(checkpoint)) if checkpoint else set()
    return {
        "frozen weights": frozen_digest(module, saved),
        "trainable": describe_values([" ".join(_trainable(module))]),
        "optimizers": " and ".join(type(each).__name__ for each in optimizers.all),
        "schedulers": " and ".join(type(each).__name__ for each in schedulers) or "none",
        "scheduler settings": describe_values([each.state_dict() for each in schedulers]),
    }


class Checkpointer:
    def __init__(
        self, args: CheckpointOptions, state: State, backend: Backend, schedulers: Sequence[Any], logger: Logger
    ) -> None:
        self.args, self.state, self.backend, self.schedulers, self.logger = args, state, backend, schedulers, logger
        self.model = ModelState(backend)
        pairs = zip(backend.stateful_optimizers(), backend.optimizers.all, strict=True)
        self.optimizers = [OptimizerState(backend, each, type(own).__name__) for each, own in pairs]
        self._saved_at, self._saved = time.monotonic(), (state.step, state.evaluated_at)
        self._has_spare = False  # an old checkpoint stays until the newest proves sound

    @property
    def path(self) -> Path:
        return run_folder.checkpoint_path(self.logger.folder, self.state.step)

    @property
    def is_current(self) -> bool:
        return self._saved == (self.state.step, self.state.evaluated_at)

    @property
    def is_overdue(self) -> bool:
        """By this process's clock."""
        minutes = self.args.save_every_minutes
        return minutes > 0 and time.monotonic() - self._saved_at > 60 * minutes

    @property
    def is_scheduled(self) -> bool:
        args, position = self.args, self.state.position
        by_step = bool(args.save_every) and self.state.step % (args.save_every or 1) == 0
        by_epoch = bool(args.save_every_epochs) and position.step == 0 and position.epoch % args.save_every_epochs == 0
        return by_step or by_epoch or self.state.step == self.state.stable_until

    @contextmanager
    def writing(self, provisional: bool) -> Iterator[str]:
        """All processes enter, and call `accelerator.save_state` with the folder that this yields.

        It gets tensors by name to write; shards go beside its files. The checkpoint appears intact, or not at all.
        """
        accelerator, state, doing = self.backend.accelerator, self.state, f"save {self.path}"
        self.backend.share_buffers()
        weights, files = self._gather()
        shards = {WEIGHTS: {name: each for name, each in weights.items() if isinstance(each, DTensor)}}
        weights = {name: each for name, each in weights.items() if name not in shards[WEIGHTS]}
        for name in files:
            files[name], shards[name] = split_off_shards(files[name])
        state.provisional, state.trainable = provisional, _trainable(self.backend.module)
        traits = traits_of(self.backend.module)
        state.traits = asdict(traits) if traits.is_checked else None
        state.log_bytes = on_main(accelerator, self.logger.flush, doing)

        def add_tensors(models: object, to_save: list[dict[str, Tensor]], folder: str) -> None:
            to_save.append(weights)
            for name, content in files.items():
                accelerator.save(content, Path(folder) / name)

        with ExitStack() as stack:
            temporary = on_main(accelerator, lambda: stack.enter_context(replacing_folder(self.path)), doing)
            hook = accelerator.register_save_state_pre_hook(add_tensors)
            with failing_together(accelerator, doing), internals.nothing_prepared(accelerator), hook:
                if not temporary.is_dir():
                    raise UserError(
                        f"Not every machine sees {self.path.parent}. Put --checkpoint_dir on a shared disk."
                    )
                yield str(temporary)
            with failing_together(accelerator, doing):
                for name, tensors in shards.items():
                    write_shards(tensors, temporary / name)
            with failing_together(accelerator, doing):
                if accelerator.is_main_process:
                    seal(temporary, state)
                    stack.close()
        self._saved_at, self._saved = time.monotonic(), (state.step, state.evaluated_at)
        self._prune()

    def prune_spare(self) -> None:
        if self._has_spare and self.state.sound_step >= self._saved[0]:
            self._prune()

    def load(self, folder: Path) -> list[str]:
        """Returns the settings that have changed. Not `load_state`, which cannot change the number of shards."""
        accelerator, module, state = self.backend.accelerator, self.backend.module, self.state
        now = _trainable(module)
        self.model.load(folder)
        if describe_values([" ".join(now)]) != state.identity["trainable"] and now != state.trainable:
            raise different_run(self.logger.folder, "it began with other parameters frozen")
        trainable = saved_names(folder) if state.trainable is None else set(state.trainable)
        for name, tensor in state_tensors(module).items():
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(name in trainable)
        if state.migrated_options is not None:
            state.identity["frozen weights"] = self._frozen_digest()

        changes = []
        for index, optimizer in enumerate(self.optimizers):
            changes += optimizer.load(folder / numbered("optimizer", index), keep_lr=bool(self.schedulers))
        for index, scheduler in enumerate(self.schedulers):
            scheduler.load_state_dict(load_data(folder / numbered("scheduler", index)))
        if accelerator.scaler is not None and (folder / "scaler.pt").exists():
            accelerator.scaler.load_state_dict(load_data(folder / "scaler.pt"))
        for hook in internals.load_state_hooks(accelerator):
            hook([], str(folder))
        for index, registered in enumerate(internals.registered_objects(accelerator)):
            registered.load_state_dict(load_data(folder / f"custom_checkpoint_{index}.pkl"))
        return changes

    def _gather(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        if self.model.update():
            self.state.identity["frozen weights"] = self._frozen_digest()
        weights, extra = self.model.gather()
        files: dict[str, Any] = {EXTRA_STATE: extra} if extra else {}
        files |= {AVERAGE: average} if (average := self.backend.gather_weights(self.backend.average.tensors)) else {}
        files |= {numbered("optimizer", index): each.gather() for index, each in enumerate(self.optimizers)}
        files |= {numbered("scheduler", index): each.state_dict() for index, each in enumerate(self.schedulers)}
        return weights, files

    def _frozen_digest(self) -> str:
        module = self.backend.module
        return frozen_digest(module, state_tensors(module).keys() - self.model.unchanged.keys())

    def _prune(self) -> None:
        folder, keep = self.logger.folder, self.args.keep_checkpoints
        doing = f"write to {folder}"
        self._has_spare = on_main(self.backend.accelerator, lambda: run_folder.prune(folder, keep, self.state), doing)


def _trainable(module: nn.Module) -> list[str]:
    return [name for name, each in state_tensors(module).items() if each.requires_grad]
