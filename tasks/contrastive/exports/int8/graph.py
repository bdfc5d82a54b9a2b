"""Rewriting a tower's float32 graph with its rounded layers. The other matrices are stored as float16."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samestep.tasks.contrastive.exports.int8.calibration import Layer, weight_key
from samestep.tasks.contrastive.exports.int8.rounding import LEVELS, TINY_SCALE, Rounded
from samestep.utils.errors import require

_RUNTIME_DOMAIN = "com.microsoft"
_FLOAT, _MOST_IN_ONE_FILE = 1, 2**31 - 2**27  # ONNX's code of float32, and protobuf's limit less room for the nodes


def write_rounded(source: Path, target: Path, layers: Sequence[Layer]) -> float:
    """Returns the share of the matrices' weights that are int8."""
    onnx = require("onnx", "onnx", "--quantize")
    model = onnx.load(source)
    rewriting = _Rewriting(onnx, model.graph, {each.key: each.rounded for each in layers})
    for node in model.graph.node:
        rewriting.add(node)
    constants = rewriting.used_constants()
    tensors = [onnx.numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = onnx.helper.make_graph(rewriting.nodes, model.graph.name, model.graph.input, model.graph.output, tensors)
    # Without the shapes that torch knew, ONNX Runtime could infer none after its own operator.
    computed = {name for node in graph.node for name in node.output}
    graph.value_info.extend(each for each in model.graph.value_info if each.name in computed)
    model.graph.CopyFrom(graph)
    model.opset_import.append(onnx.helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    is_large = sum(each.nbytes for each in constants.values()) > _MOST_IN_ONE_FILE
    (data := target.with_name(f"{target.name}.data")).unlink(missing_ok=True)
    onnx.save(model, target, save_as_external_data=is_large, location=data.name)
    matrices = [each for each in constants.values() if each.ndim > 1 and each.size > len(each)]
    return sum(each.size for each in matrices if each.dtype == np.int8) / max(1, sum(each.size for each in matrices))


class _Rewriting:
    def __init__(self, onnx: Any, graph: Any, rounded: dict[str, Rounded]) -> None:
        self.onnx, self.rounded, self.nodes = onnx, rounded, list[Any]()
        self.constants: dict[str, np.ndarray] = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
        self.uses = Counter(name for node in graph.node for name in node.input)
        self.reader_of = {name: node for node in graph.node for name in node.input}
        self.replaced: set[str] = set()  # the outputs of nodes that became part of an earlier one
        self.restored: dict[str, str] = {}  # for a matrix, what gives its float32 values from fewer bits

    def add(self, node: Any) -> None:
        if node.output[0] in self.replaced:
            return
        settings = {each.name: self.onnx.helper.get_attribute_value(each) for each in node.attribute}
        is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        if node.op_type in ("MatMul", "Gemm") and is_plain:
            rounded = self._find(node.input[1], is_transposed=not settings.get("transB"))
            if rounded and rounded.smoothing is not None:
                return self._add_product(node, rounded)
        if node.op_type == "Gather" and not settings.get("axis"):
            rounded = self._find(node.input[0])
            if rounded and rounded.smoothing is None:
                return self._add_lookup(node, rounded)
        node.input[:] = [self._in_float32(name) for name in node.input]
        self.nodes.append(node)

    def used_constants(self) -> dict[str, np.ndarray]:
        used = {name for node in self.nodes for name in _inputs(node)}
        return {name: values for name, values in self.constants.items() if name in used}

    def _find(self, name: str, is_transposed: bool = False) -> Rounded | None:
        values = self.constants.get(name)
        return None if values is None else self.rounded.get(weight_key(values.T if is_transposed else values))

    def _add_product(self, node: Any, rounded: Rounded) -> None:
        """As `Rounded.product`. The inputs are unsigned, with 128 for zero, which is what x86 multiplies fastest."""
        assert rounded.smoothing is not None and rounded.correction is not None
        smooth = self._node("Mul", node.input[0], rounded.smoothing.numpy())
        peaks = self._node("ReduceMax", self._node("Abs", smooth), np.array([-1]))
        peaks = self._node("Max", peaks, np.float32(TINY_SCALE))
        step, zero = self._constant(np.float32(1 / LEVELS)), self._constant(np.uint8(128))
        integers = self._node("QuantizeLinear", self._node("Div", smooth, peaks), step, zero)
        weights = rounded.integers.numpy().T, step, rounded.scales.flatten().numpy(), zero
        product = self._node("MatMulIntegerToFloat", integers, *weights, domain=_RUNTIME_DOMAIN)
        product, (bias, output) = self._node("Mul", product, peaks), self._bias(node)
        if isinstance(bias, str):
            product, bias = self._node("Add", product, self._in_float32(bias)), np.zeros(1, np.float32)
        self._node("Add", product, bias + rounded.correction.numpy(), output=output)

    def _bias(self, node: Any) -> tuple[np.ndarray | str, str]:
        """A product's bias, by name if it is no constant, and the name of their sum."""
        if len(node.input) > 2:
            return self.constants.get(node.input[2], node.input[2]), node.output[0]
        following = self.reader_of.get(product := node.output[0])
        if following is not None and following.op_type == "Add" and self.uses[product] == 1:
            (other,) = (name for name in following.input if name != product)
            if other in self.constants and self.constants[other].ndim == 1:
                self.replaced.add(following.output[0])
                return self.constants[other], following.output[0]
        return np.zeros(1, np.float32), product

    def _add_lookup(self, node: Any, rounded: Rounded) -> None:
        """The table stays in int8 in memory too."""
        rows = self._node("Cast", self._node("Gather", rounded.integers.numpy(), node.input[1]), to=_FLOAT)
        self._node("Mul", rows, self._node("Gather", rounded.scales.numpy(), node.input[1]), output=node.output[0])

    def _in_float32(self, name: str) -> str:
        """ONNX Runtime converts a matrix back once, as it opens the file."""
        values = self.constants.get(name)
        if values is None or values.dtype != np.float32 or values.ndim < 2:
            return name
        if name not in self.restored:
            self.restored[name] = self._from_fewer_bits(name, values)
        return self.restored[name]

    def _from_fewer_bits(self, name: str, values: np.ndarray) -> str:
        for is_transposed in (False, True):
            if (rounded := self._find(name, is_transposed)) and rounded.smoothing is None:
                integers, scales = (
                    x.numpy().T if is_transposed else x.numpy() for x in (rounded.integers, rounded.scales)
                )
                return self._node("Mul", self._node("Cast", integers, to=_FLOAT), scales)
        fits = 1e-3 < np.abs(values).max(initial=0) < np.finfo(np.float16).max
        return self._node("Cast", values.astype(np.float16), to=_FLOAT) if fits else name

    def _node(self, kind: str, *inputs: Any, output: str | None = None, **settings: Any) -> str:
        """An input is a name, or a constant's values. Returns the output's name."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or f"int8_value_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], f"int8_{len(self.nodes)}", **settings))
        return output

    def _constant(self, values: Any) -> str:
        self.constants[name := f"int8_constant_{len(self.constants)}"] = np.asarray(values)
        return name


def _inputs(node: Any) -> list[str]:
    """With those of a branch's or a loop's own nodes."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _inputs(each))]
