"""Reading YAML in time and memory that are linear in the file's size."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import yaml

from samestep.utils.errors import UserError

MOST_REPEATED = 1_000_000  # characters that aliases may add to a file


def load_yaml(content: bytes, name: object, loader: Any = yaml.SafeLoader) -> Any:
    """Raises `yaml.YAMLError` for what is not YAML."""
    reader = loader(content)
    try:
        root = reader.get_single_node()
        if root is None:
            return None
        if _expanded_size(root, {}) > 2 * len(content) + MOST_REPEATED:
            raise UserError(
                f"{name} has aliases (*NAME) that repeat more than {MOST_REPEATED:,} characters, which is the limit. "
                "Write the file without nested anchors."
            )
        return reader.construct_document(root)
    except RecursionError:
        raise yaml.YAMLError("it is nested too deeply, or an anchor holds itself") from None
    finally:
        reader.dispose()


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    """About its length with each alias written out. An alias is its anchor's own node, so each is measured once."""
    if id(node) not in known:
        if isinstance(node, yaml.ScalarNode):
            known[id(node)] = 1 + len(node.value)
        else:
            parts: Iterable[yaml.Node] = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            known[id(node)] = 1 + sum(_expanded_size(part, known) for part in parts)
    return known[id(node)]
