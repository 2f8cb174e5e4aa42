"""Decides which of a model's weights are mutable, and marks them in its traces."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, fx, nn

from fx2trt.core.digests import digest, is_plain
from fx2trt.core.signature import as_pairs
from fx2trt.errors import InputError, NoEffectWarning, warn
from fx2trt.runtime.weights import Entry, listed, settings_of
from fx2trt.tracer.ir.control_flow import Conditional
from fx2trt.tracer.ir.graph_utils import attribute_of, inputs_of, leaves, name_of, tensors_in
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.recipes import derive, weight_recipe, with_recipe
from fx2trt.tracer.mappings import is_module_class

_QUANTIZERS = {"FakeQuantize", "Quantize"}


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def memory_of(tensor: Tensor) -> object:
    """A key that is equal for tied weights, and for a weight and its counterpart in a trace."""
    if not (is_plain(tensor) and tensor.numel()):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def matches(model: nn.Module, entry: Any) -> list[str]:
    """The names of the parameters and buffers that one entry of `mutable_weights` names."""
    found: set[str] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        is_instance = is_module_class(entry) and isinstance(module, entry)
        if fnmatchcase(path, entry) if isinstance(entry, str) else is_instance or module is entry:
            found.update(f"{path}.{name}".lstrip(".") for name in tensors_of(module))
    return [name for name in tensors_of(model) if name in found or (type(entry) is str and fnmatchcase(name, entry))]


def named_weights(model: nn.Module, option: bool | Collection[Any] | None) -> dict[str, Tensor]:
    """The parameters and persistent buffers that `mutable_weights` names, and those that are tied to them."""
    if not option:
        return {}
    tensors, stored = tensors_of(model), model.state_dict(keep_vars=True)
    names = tensors if option is True else [name for entry in option for name in matches(model, entry)]
    chosen = {memory_of(tensors[name]) for name in names}
    return {name: tensor for name, tensor in tensors.items() if memory_of(tensor) in chosen and name in stored}


def names_within(path: str, names: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` that lies in the submodule at `path` to its name there."""
    return {
        name: name.removeprefix(f"{path}." * bool(path)) for name in names if name.startswith(f"{path}." * bool(path))
    }


def require_matches(model: nn.Module, option: bool | Collection[Any]) -> None:
    for entry in () if isinstance(option, bool) else option:
        if matches(model, entry):
            continue
        if is_module_class(entry):
            warn(f"{entry.__name__} in mutable_weights has no effect: no such module has weights.", NoEffectWarning)
        else:
            shown = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__}"
            raise InputError(f"mutable_weights contains {shown}, which names no weight of the model.")


class WeightSelection:
    """The weights of `model` that `option` names, except for the `state` and those that a trace needs as constants.

    `folded` holds the storages whose values Python has read during a trace.
    """

    def __init__(
        self,
        model: nn.Module,
        option: bool | Collection[Any],
        traces: Sequence[AccModule] = (),
        state: Iterable[Tensor] = (),
        folded: Collection[object] = (),
        leaf_classes: Collection[type] = (),
    ) -> None:
        self._model, self._state = model, set(map(memory_of, state))
        self.settings = settings_of(model)
        named = {name: x for name, x in named_weights(model, option).items() if memory_of(x) not in self._state}
        if any(tensor.is_meta for tensor in tensors_of(model).values()):
            raise InputError("mutable_weights needs a model whose weights have data.")
        for trace in traces:
            _pass_to_branches(trace, {memory_of(as_pairs(tensor)) for tensor in named.values()})
        self._nodes = [node for trace in traces for node in trace.graph.find_nodes(op="get_attr")]
        self._read = {memory_of(attribute_of(node)) for node in self._nodes}
        fixed = [*self._needed_as_constants(traces, leaf_classes), *self._behind_caches()]
        stored = model.state_dict(keep_vars=True)
        self._reasons: dict[str, str] = {}
        for name, tensor in named.items():
            if not is_plain(tensor) or memory_of(stored[name]) != memory_of(tensor):
                self._reasons[name] = "it is not a plain dense tensor"
            elif tensor.untyped_storage() in folded:
                self._reasons[name] = "the model's Python code reads its value"
            elif reason := next((why for other, why in fixed if _overlap(tensor, other)), None):
                self._reasons[name] = reason
        self.mutable = {name: tensor for name, tensor in named.items() if name not in self._reasons}
        first = {memory_of(tensor): name for name, tensor in reversed(self.mutable.items())}
        self._recipes = {name: weight_recipe(first[memory_of(tensor)]) for name, tensor in self.mutable.items()}
        for reason in dict.fromkeys(self._reasons.values()):
            names = [name for name, why in self._reasons.items() if why == reason]
            warn(f"mutable_weights has no effect on {listed(names)}. For each, {reason}.", NoEffectWarning)

    def _needed_as_constants(
        self, traces: Sequence[AccModule], leaf_classes: Collection[type]
    ) -> Iterator[tuple[Tensor, str]]:
        tensors = tensors_of(self._model)
        known = {memory_of(as_pairs(tensor)) for tensor in tensors.values()}
        for node in self._nodes:
            if memory_of(constant := attribute_of(node)) not in known:
                yield constant, "the model holds a view of it outside of its parameters and buffers"
                if (copied := tensors.get(node.meta.get("path", ""))) is not None and copied.numel():
                    yield copied, "it was copied for the trace"
        for trace in traces:
            for node in trace.graph.find_nodes(op="call_module"):
                for tensor in tensors_of(attribute_of(node)).values():
                    yield tensor, f"{name_of(node)} keeps a copy of its own"
            scales = {x for node in trace.graph.nodes for x in _quantization_parameters(node)}
            for node in reversed(trace.graph.nodes):
                if node in scales and node.op == "get_attr":
                    yield attribute_of(node), "TensorRT needs the quantization scales that depend on it as constants"
                elif node in scales:
                    scales.update(node.all_input_nodes)
        for module in self._model.modules():
            if type(module) in leaf_classes:
                yield from ((x, "a leaf module keeps a copy of its own") for x in tensors_of(module).values())
            if _QUANTIZERS.intersection(kind.__name__ for kind in type(module).__mro__):
                yield from ((x, "TensorRT needs a quantizer's settings as constants") for x in module.buffers())

    def _behind_caches(self) -> Iterator[tuple[Tensor, str]]:
        """Finds the weights that no trace reads, in modules that hold some other tensor which a trace does read."""
        tensors = tensors_of(self._model)
        others = self._read - {memory_of(as_pairs(tensor)) for tensor in tensors.values()}
        for module in self._model.modules() if others else ():
            if not others.isdisjoint(map(memory_of, tensors_in(list(vars(module).values())))):
                unread = [x for x in module.parameters() if memory_of(as_pairs(x)) not in self._read]
                yield from (
                    (x, "the model uses only a tensor that it may have computed from it earlier") for x in unread
                )

    def mark(self) -> None:
        """Gives a recipe to each constant of the traces that is a mutable weight."""
        marked = [derive(as_pairs, with_recipe(x, self._recipes[name])) for name, x in self.mutable.items()]
        by_memory = {memory_of(tensor): tensor for tensor in marked}
        for node in self._nodes:
            if (tensor := by_memory.get(memory_of(attribute_of(node)))) is not None:
                node.graph.owning_module.register_buffer(str(node.target), tensor)

    def entries(self) -> dict[str, Entry]:
        read = {name: x for name, x in tensors_of(self._model).items() if memory_of(as_pairs(x)) in self._read}
        found = {}
        stored = self._model.state_dict(keep_vars=True)
        for name, value in (stored | read | stored).items():
            if not isinstance(value, Tensor) or memory_of(value) in self._state:
                found[name] = Entry()
            elif name in self.mutable:
                found[name] = Entry(tuple(value.shape), value.dtype, self._recipes[name].name)
            else:
                reason = self._reasons.get(name, "")
                found[name] = Entry(tuple(value.shape), value.dtype, digest=digest(value), reason=reason)
        return found


def _pass_to_branches(module: fx.GraphModule, weights: Collection[object]) -> None:
    """Makes `weights` operands of each `torch.cond` whose branches hold them."""
    graph = module.graph
    for node in graph.find_nodes(op="call_module"):
        if not isinstance(conditional := attribute_of(node), Conditional):
            continue
        for branch in conditional.branches:
            _pass_to_branches(branch, weights)
            for inner in branch.graph.find_nodes(op="get_attr"):
                if memory_of(tensor := attribute_of(inner)) in weights:
                    name = f"_{node.name}_operand{len(node.args)}"
                    module.register_buffer(name, tensor)
                    with graph.inserting_before(node):
                        node.args = (*node.args, outer := graph.get_attr(name))
                    outer.meta.update(inner.meta)
                    inputs = {each: add_input(each.graph, name, inner) for each in conditional.branches}
                    inner.replace_all_uses_with(inputs[branch])
                    branch.graph.erase_node(inner)
                    delattr(branch, str(inner.target))
        for changed in (*conditional.branches, module):
            changed.recompile()


def add_input(graph: fx.Graph, name: str, like: fx.Node) -> fx.Node:
    """Adds a last input to `graph`."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for late in [node for node in inputs_of(graph) if node > first]:  # A pass may put a cast between two inputs.
        first.prepend(late)
    with graph.inserting_before(first):
        node = graph.placeholder(name)
    node.meta.update(like.meta)
    return node


def _quantization_parameters(node: fx.Node) -> list[fx.Node]:
    return [x for x in leaves(getattr(node.kwargs.get("acc_out_ty"), "qparams", None)) if isinstance(x, fx.Node)]


def _overlap(first: Tensor, second: Tensor) -> bool:
    if not (first.layout == second.layout == torch.strided and first.device == second.device):
        return False
    (start, end), (other_start, other_end) = map(_span, (first, second))
    return max(start, other_start) < min(end, other_end)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel())
