"""Partitions a graph into as few engines as its data dependencies allow.

Phases alternate between PyTorch and TensorRT, starting with PyTorch, and each node goes into the earliest phase in
which its operands are available. Cheap stateless nodes, such as shape arithmetic, are *floating*: they belong to no
phase, and each part that needs one recomputes it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from torch import fx

from fx2trt.errors import InputError
from fx2trt.passes import op_classes
from fx2trt.splitting.data_ranges import DataRanges, without_ranges
from fx2trt.splitting.fallback_reasons import propagate_fallbacks
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.branches import check_nodes
from fx2trt.tracer.ir.graph_utils import calls_in, is_builtin, is_part_of_tuple, is_random, name_of, tensors_in
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of

_MIN_CHEAP_OPS = 3
_MAX_REASONS_SHOWN = 3
# TensorRT fuses these only if they are in the same engine as the matmul or convolution that uses them.
_PLACED_WITH_CONSUMER = {*op_classes.QUANTIZERS, acc_ops.dequantize, acc_ops.tuple_construct}


@dataclass(frozen=True)
class Part:
    name: str
    is_engine: bool
    nodes: list[fx.Node]
    """The part's call nodes, in order. A floating node can be in several parts."""


@dataclass(frozen=True)
class Partition:
    parts: list[Part]
    """The parts, in execution order."""
    reasons: dict[fx.Node, str]
    """The reason for each fallback op. Also includes inputs and constants that no engine supports."""
    floating: Collection[fx.Node] = ()
    data_ranges: DataRanges = field(default_factory=lambda: DataRanges({}))

    @property
    def is_whole(self) -> bool:
        return not self.reasons

    def summary(self) -> str:
        """Returns a one-line summary of what falls back to PyTorch, and why."""
        # A floating op that only the output reads is in no part.
        nodes = [*self.floating, *(node for part in self.parts for node in part.nodes)]
        ops = {node for node in nodes if node.op != "get_attr" and _is_op(node)} | self.reasons.keys()
        first: dict[tuple[str, str], fx.Node] = {}
        for node, reason in self.reasons.items():
            first.setdefault((name_of(node), reason), node)
        causes = [f"{name}{_location(node)}: {reason}" for (name, reason), node in first.items()]
        if len(causes) > _MAX_REASONS_SHOWN:
            causes[_MAX_REASONS_SHOWN:] = [f"and {len(causes) - _MAX_REASONS_SHOWN} more"]
        engines = sum(part.is_engine for part in self.parts)
        counts = f"{len(self.reasons)} of {len(ops)} ops fall back to PyTorch, alongside {engines} engine(s)"
        return f"{counts}. {' | '.join(causes)}."


def _location(node: fx.Node) -> str:
    origin = origin_of(node)
    return f" ({PurePath(origin.file).name}:{origin.line})" if origin.file else ""


def partition(
    module: AccModule, causes: dict[fx.Node, str], min_size: int | None = None, data_ranges: DataRanges | None = None
) -> Partition:
    """Partitions `module` so that the nodes in `causes`, as returned by `find_reasons`, fall back to PyTorch.

    Subgraphs under `min_size` ops fall back too. By default, those of one or two ops do, unless they contain a matmul,
    a convolution or a custom op. Without `data_ranges`, so does every op on a data-dependent size.
    """
    if not (min_size is None or (type(min_size) is int and min_size >= 0)):
        raise InputError(f"min_acc_module_size is {min_size!r}; it must be a number of ops.")
    if not causes:
        return Partition([Part("_run_on_acc_0", True, list(calls_in(module.graph)))], {})

    data_ranges = data_ranges or without_ranges(module)
    reasons = propagate_fallbacks(module, causes, data_ranges.refused)
    floating = _floating(module.graph, reasons)
    members = _phases_without_small_engines(module, reasons, floating, min_size)

    order = {node: index for index, node in enumerate(module.graph.nodes)}
    parts = []
    for index, phase in enumerate(sorted(members)):
        nodes = [*members[phase], *floating_sources(members[phase], floating)]
        calls = sorted((node for node in nodes if node.op != "get_attr"), key=order.__getitem__)
        parts.append(Part(f"_run_on_{'acc' if phase % 2 else 'gpu'}_{index}", bool(phase % 2), calls))
    shown = [node for node in module.graph.nodes if node in reasons and (node not in floating or node in causes)]
    # The model is still split if the only unsupported nodes compute sizes.
    return Partition(parts, {node: reasons[node] for node in shown} or causes, floating, data_ranges)


def _phases_without_small_engines(
    module: AccModule, reasons: dict[fx.Node, str], floating: Collection[fx.Node], min_size: int | None
) -> dict[int, list[fx.Node]]:
    """Returns the nodes of each phase. Nodes in subgraphs under the minimum size are added to `reasons`."""
    graph, checks = module.graph, set(check_nodes(module))
    while True:
        phases, members = _first_phases(graph, reasons, floating, checks), defaultdict(list)
        for node in calls_in(graph):
            if node not in floating:
                members[phases[node]].append(node)
        engines = sorted(phase for phase in members if phase % 2)
        small = {phase: why for phase in engines if (why := _too_small(members[phase], min_size))}
        if not small:
            return members
        last = _last_phases(graph, phases, floating, engines[-1])
        growing = None
        for phase, why in small.items():
            if phase != growing:
                # Nodes that can move to the next engine don't fall back, and may make that engine large enough.
                stuck = [node for node in members[phase] if last[node] == phase and not is_part_of_tuple(node)]
                reasons.update(dict.fromkeys(stuck or members[phase], why))
                growing = phase + 2


def floating_sources(
    nodes: Iterable[fx.Node], floating: Collection[fx.Node], is_given: Callable[[fx.Node], bool] = lambda node: False
) -> set[fx.Node]:
    """Returns the floating nodes needed to compute `nodes`, stopping at those for which `is_given` is true."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source in floating and source not in found and not is_given(source):
                found.add(source)
                pending.append(source)
    return found


def _floating(graph: fx.Graph, reasons: Collection[fx.Node]) -> set[fx.Node]:
    floating = set(graph.find_nodes(op="get_attr"))
    input_independent = set(floating)
    for node in calls_in(graph):
        if not is_builtin(node) or is_random(node):
            continue
        is_number = not tensors_in(node.meta["val"])
        if node.target is acc_ops.size or (node not in reasons and input_independent.issuperset(node.all_input_nodes)):
            input_independent.add(node)
        follows_consumer = node.target in _PLACED_WITH_CONSUMER and node not in reasons
        if (
            node in input_independent
            or follows_consumer
            or (is_number and not is_part_of_tuple(node))
            or (is_part_of_tuple(node) and node.all_input_nodes[0] in floating)
        ):
            floating.add(node)
    return floating


def _first_phases(
    graph: fx.Graph, reasons: Collection[fx.Node], floating: Collection[fx.Node], checks: Collection[fx.Node]
) -> dict[fx.Node, int]:
    """Returns the earliest phase of each node. Even phases run in PyTorch, and odd ones are engines.

    A fallback op waits for the `checks` on tensor values before it, which may be what keeps it from failing.
    """
    phases: dict[fx.Node, int] = {}
    last_effect = last_check = 0
    for node in graph.nodes:
        phase = max((phases[source] for source in node.all_input_nodes), default=0)
        if node.op.startswith("call_") and node not in floating and not is_part_of_tuple(node):
            is_ordered = node in reasons and _has_effect(node)
            phase = max(phase, last_effect) if is_ordered else phase
            phase = max(phase, last_check) if node in reasons or node in checks else phase
            phase += phase % 2 == (node in reasons)
            last_effect = phase if is_ordered else last_effect
        last_check = max(last_check, phase) if node in checks else last_check
        phases[node] = phase
    return phases


def _has_effect(node: fx.Node) -> bool:
    """Whether `node` may have a side effect. Random ops count, so that a seed gives the same numbers as in eager."""
    return bool(node.meta.get("has_effect")) or node.op == "call_module" or is_random(node)


def _last_phases(
    graph: fx.Graph, phases: Mapping[fx.Node, int], floating: Collection[fx.Node], last_engine: int
) -> dict[fx.Node, int]:
    """Returns, for each node in an engine, the phase of the last engine that it could move to."""
    last: dict[fx.Node, int] = {}
    for node in reversed(graph.nodes):
        if node.op == "output" or node in floating or phases[node] % 2:
            last[node] = min((last[user] for user in node.users), default=last_engine)
        else:
            last[node] = phases[node] - 1
    return last


def _is_op(node: fx.Node) -> bool:
    return bool(tensors_in(node.meta["val"])) and not is_part_of_tuple(node)


def _too_small(nodes: list[fx.Node], min_size: int | None) -> str | None:
    count = sum(map(_is_op, nodes))
    if min_size is not None:
        return (
            f"its engine would have {count} op(s), and min_acc_module_size is {min_size}" if count < min_size else None
        )
    if count < _MIN_CHEAP_OPS and not any(map(op_classes.is_costly, nodes)):
        return f"an engine of {count} cheap op(s) would cost more than it saves; min_acc_module_size=1 builds it"
    return None
