"""Old import paths. A program that was written against a release keeps working after modules and names move."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

# "module": the modules that have its names now, with spaces between them. "module:name": where that name is now.
# A function that became a method is found on its class, where it takes the same arguments.
MOVED: dict[str, str] = {
    # engine/
    "engine.backends": "engine.distributed.backends engine.distributed.fsdp",
    "engine.checkpoints": "engine.checkpoints.format engine.checkpoints.model_state",
    "engine.collectives": "engine.distributed.collectives",
    "engine.evaluation": "engine.criterion",
    "engine.exporting": "engine.checkpoints.export",
    "engine.fitting": "engine.data.micro_batch_search",
    "engine.identity": "engine.checkpoints.identity",
    "engine.launch": "engine.distributed.launch",
    "engine.loading": "engine.data.loading",
    "engine.optimizer": "engine.schedule",
    "engine.order": "engine.data.order",
    "engine.profiling": "engine.reporting.profiling",
    "engine.progress": "engine.reporting.progress",
    "engine.results": "engine.reporting.results",
    "engine.run_folder": "engine.checkpoints.run_folder",
    "engine.seeding": "engine.data.seeding",
    "engine.step": "engine.engine",
    "engine.stopping": "engine.distributed.stopping",
    "engine.zero": "engine.distributed.zero",
    "engine.backends:OptimizerState": "engine.checkpoints.optimizer_state:OptimizerState",
    "engine.backends:whole": "engine.distributed.backends:unsharded",
    "engine.settings:settle": "engine.settings:resolve_options",
    "engine.collectives:add_up": "engine.distributed.collectives:all_reduce",
    "engine.collectives:from_everyone": "engine.distributed.collectives:all_gather_objects",
    "engine.collectives:together": "engine.distributed.collectives:on_all_ranks",
    "engine.zero:copy_of": "engine.distributed.zero:_copy",
    # readers/
    "readers.arrow_files": "readers.image_text.arrow_files",
    "readers.arrow_files:used_columns": "readers.image_text.columns:Columns.used.fget",
    "readers.captions": "readers.image_text.captions",
    "readers.cells": "readers.image_text.cells",
    "readers.chats": "readers.image_text.chats",
    "readers.columns": "readers.image_text.columns",
    "readers.delimited": "readers.tables.delimited",
    "readers.examples": "readers.image_text.examples",
    "readers.exif": "readers.exif.metadata",
    "readers.exif_options": "readers.exif.options",
    "readers.exif_tags": "readers.exif.tags",
    "readers.exif_values": "readers.exif.values",
    "readers.folders": "readers.image_text.folders",
    "readers.hub": "readers.image_text.hub",
    "readers.image_checks": "readers.images.checks",
    "readers.images": "readers.images.files",
    "readers.json_files": "readers.tables.json_files",
    "readers.mesh_folders": "readers.mesh.sources",
    "readers.meshes": "readers.mesh.files",
    "readers.options": "readers.image_text.options",
    "readers.overlaps": "readers.splits",
    "readers.photo_splits": "readers.exif.reader",
    "readers.photos": "readers.exif.photos",
    "readers.polygon_files": "readers.mesh.polygon_files",
    "readers.polygons": "readers.mesh.triangulation",
    "readers.rows": "readers.image_text.rows readers.paths readers.cache",
    "readers.shards": "readers.image_text.webdataset",
    "readers.sources": "readers.image_text.sources",
    "readers.splice_sets": "readers.exif.splice_sets",
    "readers.series.splits": "tasks.series.reader",
    "readers.splits": "readers.image_text.reader",
    "readers.splits:STREAM_SAMPLE": "readers.image_text.reader:_HOLD_OUT_SAMPLE",
    "readers.spool": "readers.image_text.row_cache",
    "readers.streams": "readers.image_text.streams",
    "readers.tables": "readers.tables.table",
    # tasks/
    "tasks.contrastive.batches": "tasks.common.dual_encoder.data",
    "tasks.contrastive.building": "tasks.common.dual_encoder.building",
    "tasks.contrastive.datasets": "tasks.contrastive.data tasks.common.dual_encoder.loaders",
    "tasks.contrastive.heads": "tasks.common.dual_encoder.heads",
    "tasks.contrastive.loss": "tasks.common.dual_encoder.loss",
    "tasks.contrastive.model": "tasks.common.dual_encoder.model",
    "tasks.contrastive.model:load": "tasks.contrastive.saving:load",
    "tasks.contrastive.retrieval": "tasks.contrastive.evaluation tasks.common.dual_encoder.evaluation",
    "tasks.contrastive.saving": "tasks.common.dual_encoder.saving",
    "tasks.contrastive.saving:read": "tasks.contrastive.saving:load",
    "tasks.contrastive.saving:read_whole": "tasks.contrastive.saving:load_clip",
    "tasks.contrastive.saving:save": "tasks.common.dual_encoder.saving:save_towers",
    "tasks.contrastive.using": "tasks.contrastive.inference tasks.contrastive.saving",
    "tasks.exif.authors": "tasks.exif.official_checkpoint",
    "tasks.exif.model:load": "tasks.exif.saving:load",
    "tasks.exif.patches": "tasks.exif.data",
    "tasks.mesh.attention": "tasks.common.attention",
    "tasks.mesh.building:build": "tasks.mesh.building:build_model",
    "tasks.mesh.evaluation:evaluate": "tasks.mesh.model:MeshModel.evaluate",
    "tasks.mesh.model:load": "tasks.mesh.saving:load",
    "tasks.mesh.prompts": "tasks.mesh.conditioning",
    "tasks.mesh.prompts:Prompter": "tasks.mesh.conditioning:TextConditioner",
    "tasks.mesh.splits": "tasks.mesh.reader",
    "tasks.series.bank": "tasks.series.filter_bank",
    "tasks.series.batches": "tasks.series.data",
    "tasks.series.building:build_rebuilder": "tasks.series.building:build_autoencoder",
    "tasks.series.building:likeness_of": "tasks.series.building:bank_similarities",
    "tasks.series.evaluation": "tasks.series.metrics",
    "tasks.series.evaluation:score_rebuilding": "tasks.series.model:MaskedAutoencoder.evaluate",
    "tasks.series.model:WEIGHTS": "utils.saved:WEIGHTS",
    "tasks.series.model:Rebuilder": "tasks.series.model:MaskedAutoencoder",
    "tasks.series.model:load": "tasks.series.saving:load",
    "tasks.series.pictures": "tasks.series.plots",
    "tasks.series.pictures:rebuilt_picture": "tasks.series.plots:reconstruction_picture",
    "tasks.series.predicting": "tasks.series.inference",
    "tasks.series.splits": "tasks.series.reader",
    "tasks.vlm.data": "tasks.vlm.answers",
    "tasks.vlm.datasets": "tasks.vlm.data",
    "tasks.vlm.formats:pack": "tasks.vlm.batches:pack",
    "tasks.vlm.loss": "tasks.common.speedups.tied_lookup",
    "tasks.vlm.model:Answerer": "tasks.vlm.model:VisionLanguageModel",
    "tasks.vlm.model:load": "tasks.vlm.saving:load",
    "tasks.vlm.saving:read": "tasks.vlm.saving:load",
    "tasks.vlm.saving:save": "moved:_export",
    # utils/
}


def _export(model: Any, folder: Path) -> None:
    """Subclasses override the method, so it cannot be taken from one class."""
    model.export(folder)


def _find_name(old: ModuleType, name: str) -> Any:
    path = old.__name__.removeprefix("samestep.")
    if renamed := MOVED.get(f"{path}:{name}"):
        module, _, new_name = renamed.partition(":")
        return attrgetter(new_name)(import_module(f"samestep.{module}"))
    # `from package import submodule` asks for an attribute first.
    is_submodule = PathFinder.find_spec(name, vars(old).get("__path__", [])) is not None
    if not is_submodule and not name.startswith("__"):
        for module in MOVED.get(path, "").split():
            if name in (names := vars(import_module(f"samestep.{module}"))):
                return names[name]
    raise AttributeError(f"module '{old.__name__}' has no attribute '{name}'")


class _Loader(SourceFileLoader):
    """Runs the module's file, if it still has one, and looks up in the table what that lacks."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_find_name, module)


class _Finder:
    modules = frozenset(f"samestep.{old.partition(':')[0]}" for old in MOVED)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
