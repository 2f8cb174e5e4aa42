"""Runs a schedule on data."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fx2trt.reference.dtypes import STORAGE, widen
from fx2trt.reference.errors import DataDependent, Refusal
from fx2trt.reference.graph import Layer, Value
from fx2trt.reference.layers import kernel_of
from fx2trt.reference.schedule import Block, Conditional, Loop, Step


class Values(dict[Value, Tensor]):
    """The tensors computed so far. Only shape inference leaves any out."""

    def __missing__(self, value: Value) -> Tensor:
        raise DataDependent(value.name)

    def operands(self, layer: Layer) -> list[Tensor | None]:
        return [None if value is None else self[value] for value in layer.inputs]


@contextlib.contextmanager
def blaming(layer: Layer) -> Iterator[None]:
    """Reports a refusal, or torch's own complaint, as the failure of `layer`."""
    try:
        yield
    except (Refusal, RuntimeError, IndexError, ValueError) as error:
        raise layer.error(error) from error


def as_declared(layer: Layer, value: Value, result: Tensor) -> Tensor:
    """Holds `result` against what TensorRT declares, and rounds it to the declared type."""
    dtype = STORAGE[value.dtype]
    computed_in = torch.float32 if dtype.is_floating_point else dtype
    if result.dtype not in (dtype, computed_in) or not value.admits(result.shape):
        raise layer.error(
            f"it gives {result.dtype} of shape {tuple(result.shape)}, "
            f"but TensorRT declares {value.dtype} of shape {value.shape}"
        )
    return result.to(dtype)


class Interpreter:
    def run(self, block: Block, given: Values) -> Values:
        values = Values(given)
        for step, last_uses in block.steps:
            values.update(self.step(step, values))
            for value in last_uses:
                values.pop(value, None)
        return values

    def step(self, step: Step, values: Values) -> dict[Value, Tensor]:
        if isinstance(step, Layer):
            layers = [step] * len(step.outputs)
            with blaming(step):
                results = self.layer(step, values.operands(step))
        else:
            layers = step.exits
            results = self.loop(step, values) if isinstance(step, Loop) else self.conditional(step, values)
        return {
            value: as_declared(layer, value, result)
            for layer, value, result in zip(layers, step.outputs, results, strict=True)
        }

    def layer(self, layer: Layer, operands: list[Tensor | None]) -> list[Tensor]:
        kernel = kernel_of(layer)
        if not kernel.only_moves:
            operands = [None if operand is None else widen(operand) for operand in operands]
        results = kernel.compute(layer, *operands)
        return [results] if isinstance(results, Tensor) else list(results)

    def conditional(self, conditional: Conditional, values: Values) -> list[Tensor]:
        return self.branch(conditional, 0 if values[conditional.condition] else 1, values)

    def branch(self, conditional: Conditional, side: int, values: Values) -> list[Tensor]:
        entered = {layer.output: values[layer.input()] for layer in conditional.entries}
        inner = self.run(conditional.branches[side], Values(values | entered))
        return [inner[layer.input(side)] for layer in conditional.exits]

    def loop(self, loop: Loop, values: Values) -> list[Tensor]:
        count = max(int(values[loop.limits["COUNT"].input()]), 0) if "COUNT" in loop.limits else None
        state = {layer.output: values[layer.input()] for layer in loop.recurrences}
        gathered: dict[Layer, list[Tensor]] = {
            layer: [] for layer in loop.exits if layer["kind"] != "LAST_VALUE"
        }

        def run_trip(block: Block, trip: int) -> Values:
            items = {
                layer.output: _item(layer, values[layer.input()], trip, count)
                for layer in loop.iterators
                if layer.output in block.needs
            }
            return self.run(block, Values(values | state | items))

        for trip in itertools.count() if count is None else range(count):
            if "WHILE" in loop.limits and not run_trip(loop.test, trip)[loop.limits["WHILE"].input()]:
                break
            inner = run_trip(loop.body, trip)
            for layer, items in gathered.items():
                items.append(inner[layer.input()])
            for layer in loop.recurrences:
                if inner[layer.input(1)].shape != state[layer.output].shape:
                    raise layer.error("its shape changes from one trip to the next")
                state[layer.output] = inner[layer.input(1)]

        def result(layer: Layer) -> Tensor:
            if layer not in gathered:
                if layer.input() not in state:
                    raise layer.error("only a recurrence has a last value")
                return state[layer.input()]
            items, length = gathered[layer], int(values[layer.input(1)])
            if length != len(items):
                raise layer.error(f"its length is {length} and the loop ran {len(items)} times: undefined")
            if not items:
                return self.empty_concatenation(loop, layer, values)
            with blaming(layer):
                return torch.stack(items[::-1] if layer["kind"] == "REVERSE" else items, layer["axis"])

        return [result(layer) for layer in loop.exits]

    def empty_concatenation(self, loop: Loop, layer: Layer, values: Values) -> Tensor:
        """The output of a loop that never ran, whose other sizes only shape inference can tell."""
        from fx2trt.reference.shapes import ShapeInterpreter  # It derives from this class.

        try:
            results = ShapeInterpreter(sizes=None).loop(loop, values)
        except DataDependent as error:
            raise layer.error("the loop never ran, and its shape depends on the loop's data") from error
        result = results[loop.exits.index(layer)]
        return torch.empty(result.shape, dtype=result.dtype)


def _item(iterator: Layer, tensor: Tensor, trip: int, count: int | None) -> Tensor:
    index = trip
    if iterator["reverse"]:
        if count is None:
            raise iterator.error("a reverse iterator needs a trip count")
        index = count - 1 - trip
    if index >= tensor.shape[iterator["axis"]]:
        raise iterator.error(f"item {index} is past the end of shape {tuple(tensor.shape)}: undefined")
    return tensor.select(iterator["axis"], index)
