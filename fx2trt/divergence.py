"""Finds the node at which a network leaves eager PyTorch."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx
from torch.fx.node import map_aggregate

from fx2trt.comparison import layout_difference, relative_error, scale_of
from fx2trt.converters import Value
from fx2trt.network import Network
from fx2trt.passes.roles import QUANTIZERS, float_dtypes
from fx2trt.passes.running import Call, Environment, undisturbed
from fx2trt.reference.program import Program
from fx2trt.specs import InputTensorSpec
from fx2trt.tracer.acc_module import AccModule
from fx2trt.tracer.graphs import is_random, leaves, name_of, outputs_of, tensors_in, with_values
from fx2trt.tracer.origin import Origin, origin_of
from fx2trt.tracer.registry import ACC_OPS
from fx2trt.verification import Verifier, error_of_picks

Cause = Literal["converter", "overflow", "rounding", "trace", "engine"]

NODE_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""How far one node's layers may be from its op on the same operands, relative to the result's scale."""
# A value on the border between two steps may round either way.
_ONE_STEP = {torch.int8: 1.5 / 127, torch.float8_e4m3fn: 0.15}
_NOISE_STEPS = 16

_EXPLANATIONS = {
    "converter": "Its layers give another result than the op does on the same operands, so check its converter.",
    "overflow": "Its values leave the range of their type. Lower with examples that reach such values and "
    "overflow_guard=True, or name it in keep_fp32.",
    "rounding": "Each node is right by itself, and rounding adds up. Name this part of the model in keep_fp32, or "
    "pass a larger tolerance.",
    "trace": "The traced graph disagrees with the model in eager already, so check any mappings of your own.",
    "engine": "The network is right in the reference evaluator, so the fault lies in the engine that TensorRT built "
    "of it. Try tf32=False, keep_fp32, or another release of TensorRT.",
}


@dataclass(frozen=True)
class Divergence:
    """Where a lowered model leaves eager PyTorch, and why."""

    node: str
    """The node's name, which `keep_fp32` takes."""
    op: str
    origin: Origin
    """Its `module_path`, `file`, `line` and `text` in the model."""
    error: float
    """Relative to the scale of the node's result."""
    cause: Cause

    @classmethod
    def at(cls, node: fx.Node, error: float, cause: Cause) -> "Divergence":
        return cls(node.name, name_of(node), origin_of(node), error, cause)

    def __str__(self) -> str:
        size = f"by {self.error:.2g} of its scale" if self.error < math.inf else "altogether"
        subject = {"engine": "The engine leaves the evaluator", "trace": "The trace leaves the model"}.get(
            self.cause, "The network first leaves eager"
        )
        return f"{subject} at node {self.node!r} ({self.op}), {size}.{self.origin.cite()}\n{_EXPLANATIONS[self.cause]}"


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


def local_error(step: Step) -> tuple[float, float]:
    """How far a node's layers are from its op, and how far they may be."""
    node = step.node
    operands = tensors_in([step.operands[source] for source in node.all_input_nodes])
    if step.local is None or any(tensor.float().isnan().any() for tensor in operands if tensor.is_floating_point()):
        return 0.0, 0.0  # TensorRT does not say what becomes of NaN.
    dtypes = {dtype for part in (node, *node.all_input_nodes) for dtype in float_dtypes(part)} or {torch.float32}
    coarsest = max(dtypes & NODE_TOLERANCES.keys(), key=NODE_TOLERANCES.__getitem__, default=torch.float32)
    tolerance, errors = NODE_TOLERANCES[coarsest], [0.0]
    for ours, theirs in zip(tensors_in(step.network), tensors_in(step.local), strict=True):
        if layout_difference(ours, theirs):
            return math.inf, tolerance
        if node.target in QUANTIZERS:
            top = 127.0 if theirs.dtype == torch.int8 else 1.0
            return relative_error(ours.float(), theirs.float(), top), _ONE_STEP[theirs.dtype]
        error = relative_error(ours, theirs)
        if error > tolerance and theirs.is_floating_point():
            # Where terms cancel, the result is no more exact than they are.
            noise = max(map(_magnitude, operands), default=0.0) * torch.finfo(torch.float32).eps * _NOISE_STEPS
            error = min(error, relative_error(ours, theirs, noise / tolerance))
        elif error > tolerance and node.target in ACC_OPS and (picks := ACC_OPS[node.target].picks):
            error = error_of_picks(picks, ours, theirs, with_values(node.kwargs, step.operands.__getitem__))
        errors.append(error)
    return max(errors), tolerance


def _magnitude(tensor: torch.Tensor) -> float:
    return scale_of(tensor.float()) if tensor.is_floating_point() else 0.0


def _accumulated_error(step: Step) -> float | None:
    if step.accumulated is None or step.node.target in QUANTIZERS:
        return None
    pairs = zip(tensors_in(step.network), tensors_in(step.accumulated), strict=True)
    return max(math.inf if ours.shape != theirs.shape else relative_error(ours, theirs) for ours, theirs in pairs)


def _overflows(step: Step, expected: Any) -> bool:
    pairs = zip(tensors_in(step.network), tensors_in(expected), strict=True)
    return any(
        ours.dtype in (torch.float16, torch.bfloat16)
        and ours.shape == theirs.shape
        and bool((~ours.isfinite() & theirs.isfinite()).any())
        for ours, theirs in pairs
    )


class _Found(Exception):
    def __init__(self, divergence: Divergence) -> None:
        self.divergence = divergence


def search(
    walk: Walk, verifier: Verifier, tensors: Call, engine_outputs: Sequence[torch.Tensor] | None = None
) -> Divergence | None:
    """The first faulty node; else the start of an error that fails `verifier`; else a fault of the engine."""
    module = walk.module
    errors: dict[fx.Node, float] = {}
    overflowed: set[fx.Node] = set()

    def run(*inputs: torch.Tensor) -> Any:
        for step in walk.steps(inputs):
            if (error := _accumulated_error(step)) is not None:
                errors[step.node] = error
                if error == math.inf and _overflows(step, step.accumulated):
                    overflowed.add(step.node)
            error, tolerance = local_error(step)
            if error > tolerance and not overflowed:
                raise _Found(
                    Divergence.at(step.node, error, "overflow" if _overflows(step, step.local) else "converter")
                )
        return step.network

    try:
        with undisturbed(tensors):
            outputs = module.signature.call(run, [*tensors, *module.state])
    except _Found as found:
        return found.divergence

    eager, results = verifier.run_eagerly(tensors), outputs_of(module.graph)
    if (index := verifier.first_failure(tensors, outputs, eager)) is not None:
        with undisturbed(tensors):
            traced = walk.traced.run_flat(tensors)
        if verifier.first_failure(tensors, traced, eager) == index:
            return Divergence.at(results[index], verifier.errors(tensors, traced, eager)[index], "trace")
        node = _start_of_error(results[index], errors, verifier.tolerance)
        return Divergence.at(node, errors.get(node, math.inf), "overflow" if node in overflowed else "rounding")
    if engine_outputs is not None and (index := verifier.first_failure(tensors, engine_outputs, eager)) is not None:
        ours, theirs = engine_outputs[index], outputs[index]
        error = math.inf if layout_difference(ours, theirs) else relative_error(ours, theirs)
        return Divergence.at(results[index], error, "engine")
    return None


def _start_of_error(output: fx.Node, errors: dict[fx.Node, float], tolerance: float) -> fx.Node:
    """The earliest node from which a path leads to `output` on which every value is off."""
    reached, start = {output}, output
    for node in reversed(output.graph.nodes):
        if node in reached and errors.get(node, math.inf) > tolerance and tensors_in(node.meta["val"]):
            reached.update(node.all_input_nodes)
            start = node if node in errors else start
    return start
