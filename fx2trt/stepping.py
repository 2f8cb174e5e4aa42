"""Steps through a network in the evaluator, node by node, beside eager PyTorch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from fx2trt.converters import Value
from fx2trt.network import Network
from fx2trt.passes.running import Environment
from fx2trt.reference.program import Program
from fx2trt.specs import InputTensorSpec
from fx2trt.tracer.acc_module import AccModule
from fx2trt.tracer.graphs import is_random, leaves, tensors_in
from fx2trt.tracer.registry import ACC_OPS


@dataclass(frozen=True)
class Step:
    """One node's value, as each side has it."""

    node: fx.Node
    network: Any
    local: Any
    """Eager's, from the network's own operands. None if the two can't be compared."""
    accumulated: Any
    """Eager's, from the model's inputs. None if the model has no such value."""
    operands: Environment


class _WatchedNetwork(Network):
    """Notes the names of the tensors that each node gives."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[fx.Node, Any] = {}

    def _add(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        result = super()._add(node, values)
        parts = leaves(result)
        if node.op.startswith("call_") and parts and all(isinstance(x, Value) and not x.is_number for x in parts):
            self.names[node] = map_aggregate(result, self._named)
        return result

    def _named(self, value: Any) -> Any:
        if value.constant is not None:
            return value.constant
        if not (value.trt.is_network_input or value.trt.name.startswith("watched ")):
            value.trt.name = f"watched {self.definition.num_layers} {id(value)}"
        return _Watched(value.trt)


@dataclass(frozen=True)
class _Watched:
    tensor: Any


class Walk:
    """Steps through the network of `module` in the evaluator, beside eager.

    `traced` is the graph that `module` was made from by lowering its precision, or `module` itself.
    """

    def __init__(self, module: AccModule, traced: AccModule, specs: Sequence[InputTensorSpec]) -> None:
        self.module, self.traced = module, traced
        network = _WatchedNetwork()
        network.convert(module, [*specs, *InputTensorSpec.from_tensors(module.state)])
        self._program, self._input_names = Program(network.definition), network.input_names
        self._names: dict[fx.Node, Any] = {
            node: map_aggregate(parts, lambda part: part.tensor.name if isinstance(part, _Watched) else part)
            for node, parts in network.names.items()
        }

    def steps(self, inputs: Sequence[torch.Tensor]) -> Iterator[Step]:
        """Each node in the graph's order. Values are dropped once nothing needs them."""
        named = dict(zip(self._input_names, inputs, strict=True))
        wanted = Counter(name for name in leaves(list(self._names.values())) if isinstance(name, str))
        computed, stream = self._program.stream(named)
        arrived: dict[str, torch.Tensor] = {}

        def fetch(name: Any, like: torch.Tensor) -> torch.Tensor:
            if not isinstance(name, str):
                constant: torch.Tensor = name.to(like.device)
                return constant
            while name not in arrived:
                each, tensor = next(stream)
                if wanted[each]:
                    arrived[each] = tensor
            wanted[name] -= 1
            return (arrived[name] if wanted[name] else arrived.pop(name)).to(like.device, like.dtype)

        values, eager = Environment(self.module.graph, inputs), _EagerSteps(self.traced, inputs)
        for node in self.module.graph.nodes:
            names = leaves(self._names.get(node))
            if node in self._names and all(name in computed for name in names if isinstance(name, str)):
                parts = [fetch(*pair) for pair in zip(names, tensors_in(node.meta["val"]), strict=True)]
                value = parts[0] if isinstance(node.meta["val"], torch.Tensor) else tuple(parts)
                yield Step(node, value, _in_float32(node, values), eager.value_of(node), values)
            else:
                value = values.compute(node)
                if node.op == "output":
                    yield Step(node, value, None, None, values)
            values.advance(node, value)


def _in_float32(node: fx.Node, values: Environment) -> Any:
    """What `node` gives in eager, if it computes as the evaluator does: in float32, with one rounding."""
    if is_random(node):
        return None
    if not (node.target in ACC_OPS and ACC_OPS[node.target].is_builtin):
        return values.compute(node)

    def widened(x: Any) -> Any:
        return x.float() if isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x

    exact = values.compute(node, lambda value: tuple(map(widened, value)) if type(value) is tuple else widened(value))
    dtypes = iter(tensor.dtype for tensor in tensors_in(node.meta["val"]))
    return map_aggregate(exact, lambda tensor: tensor.to(next(dtypes)))  # type: ignore[union-attr]


class _EagerSteps:
    def __init__(self, module: AccModule, inputs: Sequence[torch.Tensor]) -> None:
        self._values = Environment(module.graph, inputs)
        self._remaining = iter(module.graph.nodes)
        self._names = {node.name for node in module.graph.nodes}
        self._random: set[fx.Node] = set()

    def value_of(self, wanted: fx.Node) -> Any:
        for node in self._remaining if wanted.name in self._names else ():
            self._values.advance(node, self._values.compute(node))
            if is_random(node) or (tensors_in(node.meta["val"]) and self._random & {*node.all_input_nodes}):
                self._random.add(node)
            if node.name == wanted.name:
                return None if node in self._random or wanted.meta.get("is_rescaled") else self._values[node]
        return None
