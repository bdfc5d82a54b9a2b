"""An option is a dataclass field that carries its own bounds, and says whether it may change when a run resumes."""

import math
import re
from collections.abc import Mapping
from copy import copy
from dataclasses import FrozenInstanceError, dataclass, field, fields
from pathlib import PurePath
from typing import Any, ClassVar, Literal, Self, TypeVar, cast

from samestep.utils.errors import UserError

T = TypeVar("T")
# fixed: a change is refused. reported: it changes the steps, so the run says so. free: it may change.
# once: it applies to one command, and the next one does not inherit it.
Resume = Literal["fixed", "reported", "free", "once"]
_LARGEST_FLOAT = 1e30  # near the end of float32's range, with room for the factors that an optimizer applies
_LARGEST_INTEGER = 2**63 - 1
# A NUL, or half of a surrogate pair. U+DC80 to U+DCFF stand for the bytes of a file name that is not UTF-8.
_NOT_TEXT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class Rule:
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    resume: Resume = "fixed"
    # Memory grows with it. Its `most` is far above any real use, and is checked because the system may kill the
    # process before an allocation fails.
    is_size: bool = False

    def check(self, name: str, value: object) -> None:
        if isinstance(value, str | PurePath) and (found := _NOT_TEXT.search(str(value))):
            raise UserError(f"--{name} has the character {found[0]!r}, which no path or text can hold. Take it out.")
        if isinstance(value, float) and math.isnan(value):
            raise UserError(f"--{name} must be a number, not nan.")
        if isinstance(value, int | float) and (bound := self._broken_bound(value)):
            raise UserError(f"--{name} must be {bound}, not {value}.")

    def _broken_bound(self, value: float) -> str | None:
        if self.least is not None and value < self.least:
            return f"at least {self.least}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.below is not None and value >= self.below:
            return f"below {self.below}"
        most = self.most
        if most is None:
            most = _LARGEST_INTEGER if isinstance(value, int) else _LARGEST_FLOAT
        return f"at most {most}" if value > most else None


def option(
    default: T,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    resume: Resume = "fixed",
    is_size: bool = False,
) -> T:
    """A field of an `OptionGroup`. The bounds of a tuple are those of each item."""
    return field(default=default, metadata={"rule": Rule(least, above, most, below, resume, is_size)})


def rules_of(options: Any) -> dict[str, Rule]:
    """Of each field of a dataclass or its instance. A subclass that only changes a default keeps the rule."""
    kind = options if isinstance(options, type) else type(options)
    rules = {each.name: Rule() for each in fields(kind)}
    for owner in reversed(kind.__mro__):
        declared = vars(owner).get("__dataclass_fields__", {})
        rules |= {name: each.metadata["rule"] for name, each in declared.items() if "rule" in each.metadata}
    return rules


class _Freezing(type):
    """Not `frozen=True`: a plain `@dataclass` could not extend that, nor could `__post_init__` fill in a default."""

    def __call__(cls, *positional: Any, **named: Any) -> Any:
        options = super().__call__(*positional, **named)
        names = [each.name for each in fields(options) if not each.kw_only]
        vars(options)["_given"] = dict(zip(names, positional, strict=False)) | named
        return options


@dataclass
class OptionGroup(metaclass=_Freezing):
    """Options that belong together. A command's options inherit from several groups, and a function names the one
    that it needs. They are checked as they are made, and frozen from then on.
    """

    # The options at which --help starts a new group, and its title. Default: one group, named after the class.
    help_groups: ClassVar[dict[str, str]] = {}
    # The options that --help shows first, in this order.
    everyday: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, rule in rules_of(self).items():
            value = getattr(self, name, None)
            for item in value if isinstance(value, tuple) else [value]:
                rule.check(name, item)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_given" in vars(self):
            raise FrozenInstanceError(f"Options are frozen. Make others with dataclasses.replace(args, {name}=...).")
        super().__setattr__(name, value)

    @property
    def given(self) -> Mapping[str, Any]:
        """The options that were set by the user, and not by a default."""
        return cast(Mapping[str, Any], vars(self)["_given"])

    def resolve_with(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Resolve again with other defaults, the demo's or a resumed run's. Only before the options are first used."""
        resolved = type(self)(**{**defaults, **given})
        vars(self).update(vars(resolved), _given=given)

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy with these values for the options that the user left out. None of them is checked."""
        changed = copy(self)
        vars(changed).update({name: value for name, value in defaults.items() if self.given.get(name) is None})
        return changed

    def with_values(self, **changes: Any) -> Self:
        """A copy with values that a run has worked out. Unlike `replace`, it does not check or derive anything."""
        changed = copy(self)
        vars(changed).update(changes, _given={**self.given, **changes})
        return changed
