"""Writing an ONNX graph with Python's operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from labelfleet.workers.errors import UserError

OPSET, IR_VERSION = 18, 8  # the first with antialiased resizing
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 3  # the last whose trees may have several values in a leaf
MOST_BYTES = 2**31 - 2**24  # protobuf's limit, with room for the nodes


def _operator(kind: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = (self, self.like(other))
        return self.graph.node(kind, *(operands[::-1] if swapped else operands))

    return apply


class Value:
    """A tensor of a graph. Numbers and arrays that it is combined with take its type."""

    __array_ufunc__ = None  # so that `array * value` comes here

    def __init__(self, graph: "Graph", name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __matmul__, __pow__, __and__ = _operator("MatMul"), _operator("Pow"), _operator("And")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    maximum, minimum = _operator("Max"), _operator("Min")

    def like(self, other: Any) -> "Value":
        is_value = isinstance(other, Value)
        return other if is_value else self.graph.constant(np.asarray(other, self.dtype))

    def apply(self, kind: str, *inputs: Any, **attributes: Any) -> "Value":
        return self.graph.node(kind, self, *inputs, **attributes)

    def cast(self, dtype: Any) -> "Value":
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return Value(self.graph, self.apply("Cast", to=to).name, dtype)

    def clip(self, low: Any, high: Any) -> "Value":
        return self.maximum(low).minimum(high)

    def reduce(self, kind: str, *axes: int, keep: bool = True) -> "Value":
        return self.apply(f"Reduce{kind}", axes, keepdims=int(keep))

    def columns(self, which: Any) -> "Value":
        return self.apply("Gather", np.asarray(which, np.int64), axis=1)

    def where(self, condition: Any, otherwise: Any) -> "Value":
        chosen = self.graph.node("Where", condition, self, self.like(otherwise))
        return Value(self.graph, chosen.name, self.dtype)

    def unit(self) -> "Value":
        return self / self.reduce("L2", 1).maximum(1e-12)


def concatenate(values: Sequence[Value], axis: int = 1) -> Value:
    return values[0].apply("Concat", *values[1:], axis=axis)


def sigmoid(logits: Value) -> Value:
    """ONNX Runtime's own is too coarse near 0, where a rule may compare a row's scores."""
    return 1 / (1 + (logits * -1).apply("Exp"))


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise UserError(
            f"This run needs {size / 1e9:.1f} GB as ONNX, and one file holds 2.1. "
            "Use `labelfleet serve`."
        )


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Value:
        self.inputs.append(_described(name, dtype, shape))
        return Value(self, name, dtype)

    def constant(self, values: Any) -> Value:
        array, name = np.asarray(values), f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return Value(self, name, array.dtype)

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """None stands for an input that is left out."""
        values = [v if v is None or isinstance(v, Value) else self.constant(v) for v in inputs]
        names, name = [value.name if value else "" for value in values], f"value{len(self.nodes)}"
        outputs = [name, f"{name}.indices"] if kind == "TopK" else [name]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        is_test = kind in ("Equal", "Greater", "GreaterOrEqual", "IsNaN")
        dtype = bool if is_test else np.int64 if kind == "Shape" else None
        return Value(self, name, dtype or next(value.dtype for value in values if value))

    def inline(self, model: onnx.ModelProto, value: Value) -> list[Value]:
        """The outputs of another model, whose one input is `value`."""
        inner = compose.add_prefix_graph(model.graph, f"part{len(self.nodes)}.", inplace=True)
        self.nodes += [helper.make_node("Identity", [value.name], [inner.input[0].name])]
        for node in inner.node:
            del node.metadata_props[:]  # stack traces, with this machine's paths
        self.nodes += inner.node
        self.constants += inner.initializer
        types = {one.name: one.type.tensor_type.elem_type for one in inner.output}
        return [Value(self, name, helper.tensor_dtype_to_np_dtype(t)) for name, t in types.items()]

    def model(self, outputs: dict[str, Value], shape: Sequence[int | str]) -> onnx.ModelProto:
        weights = sum(len(one.raw_data) for one in self.constants)
        check_size(weights + sum(node.ByteSize() for node in self.nodes))
        ends = [helper.make_node("Identity", [one.name], [name]) for name, one in outputs.items()]
        described = [_described(name, one.dtype, shape) for name, one in outputs.items()]
        graph = helper.make_graph(self.nodes + ends, "run", self.inputs, described, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        if any(node.domain == ML_DOMAIN for node in self.nodes):
            opsets.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def _described(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)
