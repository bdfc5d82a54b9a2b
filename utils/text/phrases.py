"""Counts and lists of names, as messages give them."""

from collections.abc import Iterable


def counted(count: int, thing: str, plural: str = "") -> str:
    return f"{count:,} {thing if count == 1 else plural or f'{thing}s'}"


def listed(names: Iterable[object], limit: int = 12) -> str:
    names = list(names)
    return ", ".join(map(str, names[:limit])) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
