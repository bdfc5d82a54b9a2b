"""Old import paths. A program that was written against a release keeps working after modules and names move."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# "module": the modules that have its names now, with spaces between them. "module:name": where that name is now.
MOVED: dict[str, str] = {
    # engine/
    # readers/
    # tasks/
    # utils/
}


def _find_name(old: ModuleType, name: str) -> Any:
    path = old.__name__.removeprefix("samestep.")
    if renamed := MOVED.get(f"{path}:{name}"):
        module, _, new_name = renamed.partition(":")
        return getattr(import_module(f"samestep.{module}"), new_name)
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
