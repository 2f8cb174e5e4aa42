"""A network as plain data, which needs no TensorRT object to stay alive."""

from dataclasses import dataclass
from typing import Any

from fx2trt.reference.errors import EvaluationError

Shape = tuple[int, ...]


@dataclass(eq=False)
class Value:
    """A tensor of the network, as TensorRT declares it: -1 stands for a dynamic size."""

    name: str
    dtype: str
    shape: Shape

    @property
    def is_static(self) -> bool:
        return -1 not in self.shape

    def admits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and all(
            declared in (-1, size) for declared, size in zip(self.shape, shape, strict=True)
        )


@dataclass(eq=False)
class Layer:
    """A layer. `layer["op"]` is the attribute of that name, with enums as names and weights as tensors."""

    kind: str
    name: str
    metadata: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]
    # The boundary layers of one loop or conditional share a number.
    construct: int | None = None
    tf32: bool = False

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def input(self, index: int = 0) -> Value:
        value = self.inputs[index] if index < len(self.inputs) else None
        if value is None:
            raise self.error(f"input {index} is not set")
        return value

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def error(self, reason: object) -> EvaluationError:
        origin = f"\n  from {self.metadata}" if self.metadata else ""
        return EvaluationError(f"{self.kind} layer {self.name!r}: {reason}{origin}")


@dataclass(eq=False)
class Graph:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    layers: list[Layer]
    # The inputs whose values, and not only shapes, decide sizes.
    shape_inputs: list[str]
    # The (input, axis) pairs that share each dimension name, and so must be equal.
    named_dimensions: dict[str, list[tuple[str, int]]]
