"""BatchSplitter, which runs a batch that is too large for a model's engines as several smaller ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fx2trt.core.interface import Batching
from fx2trt.core.specs import count_profiles, within
from fx2trt.errors import InputError, UnsupportedError
from fx2trt.runtime.lowered_module import LoweredModule, format_range


class BatchSplitter(nn.Module):
    """Wraps a lowered model so that it takes a batch of any size. One above the maximum is split and joined again.

    Args:
        module: What `lower_to_trt` or `load` returned, for a model with a dynamic batch size. It becomes `module`.
        assume_independent: Trusts you that a sample's result does not depend on the rest of its batch, where lowering
            could not show that, as for a custom op.

    Raises:
        UnsupportedError: The model has state or an output without a batch dimension, or its samples may depend on
            each other.
    """

    def __init__(self, module: LoweredModule, *, assume_independent: bool = False) -> None:
        super().__init__()
        if not isinstance(module, LoweredModule):
            raise InputError(f"BatchSplitter takes what lower_to_trt returns, not a {type(module).__name__}.")
        if obstacle := _obstacle(module, assume_independent):
            raise UnsupportedError(f"This model's batches can't be split: {obstacle}")
        self.module = module
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model. The pieces of a batch that is too large differ in size by at most one."""
        rejection, misfit = None, None
        for trace in _batched_traces(self.module):
            try:
                tensors = trace.signature.parameters.flatten(args, kwargs)
            except InputError:
                continue
            if (count := _piece_count(trace, tensors)) == 1:
                break
            if count == 0:
                misfit = misfit or (trace, tensors)
                continue
            try:
                objects = trace.signature.check_call(args, kwargs)
                with self.module.fixed_weights():
                    return trace.signature.finish(tensors, _run_in_pieces(trace, tensors, count), objects)
            except InputError as error:
                rejection = rejection or error
        else:
            if rejection:
                raise rejection
            if misfit:
                try:
                    return self.module(*args, **kwargs)  # A trace for one batch size may still take the call.
                except InputError as error:  # It may blame the batch size, which would mislead here.
                    raise InputError(_describe_misfit(*misfit)) from error
        return self.module(*args, **kwargs)


def _batched_traces(module: LoweredModule) -> list[LoweredModule]:
    traces = (module, *module.variants)
    return [trace for trace in traces if any(axis is not None for axis in _batching(trace).inputs)]


def _batching(trace: LoweredModule) -> Batching:
    assert trace.interface is not None
    return trace.interface.batching


def _obstacle(module: LoweredModule, assume_independent: bool) -> str | None:
    if module.interface is None:
        return (
            "it is lowered in parts, or by an older release, so its batch dimension is unknown. "
            "Lower it again with require_full_compilation=True, or split the batches yourself."
        )
    if module.state:
        names = dict.fromkeys(name for trace in (module, *module.variants) for name in trace.signature.state)
        return f"it keeps state ({', '.join(names)}), which each piece would advance."
    if not (traces := _batched_traces(module)):
        return "no input has a dynamic dimension 0. Lower it with max_batch_size."
    for trace in traces:
        batching, signature = _batching(trace), trace.signature
        for path, axis in signature.without_checks(list(zip(signature.output_paths, batching.outputs, strict=True))):
            if axis is None:
                return f"{path} has no dimension of the batch's size, along which the pieces could be joined."
        if batching.dependence and not assume_independent:
            return (
                f"a sample's result may depend on the other samples, because {batching.dependence}\n"
                "If you know that it does not, pass assume_independent=True."
            )
    return None


def _piece_count(trace: LoweredModule, tensors: Sequence[torch.Tensor]) -> int:
    """The fewest pieces, of sizes that differ by at most one, that all fit a profile, or 0 if there are none."""
    specs, axes = list(trace.input_specs.values()), _batching(trace).inputs
    if any(tensor.ndim != len(spec.shape) for tensor, spec in zip(tensors, specs, strict=True)):
        return 0
    batched = [(index, axis) for index, axis in enumerate(axes) if axis is not None]
    batch, *others = (tensors[index].shape[axis] for index, axis in batched)
    if any(other != batch for other in others):
        return 0
    allowed = []
    for profile in range(count_profiles(specs) or 1):
        ranges, shapes = [spec.range_in(profile) for spec in specs], [list(tensor.shape) for tensor in tensors]
        least = max(ranges[index][0][axis] for index, axis in batched)
        most = min(ranges[index][2][axis] for index, axis in batched)
        for index, axis in batched:
            shapes[index][axis] = most
        if most and all(map(within, shapes, ranges)):
            allowed.append(range(least, most + 1))
    for count in range(1, batch + 1) if allowed else ():
        if all(any(size in sizes for sizes in allowed) for size in (batch // count, -(-batch // count))):
            return count
    return 0


def _describe_misfit(trace: LoweredModule, tensors: Sequence[torch.Tensor]) -> str:
    specs = trace.input_specs
    profiles = range(count_profiles(list(specs.values())) or 1)
    lines = (
        f"{name} has shape {tuple(tensor.shape)}, and a piece must be "
        + " or ".join(format_range(spec.range_in(profile)) for profile in profiles)
        for (name, spec), tensor in zip(specs.items(), tensors, strict=True)
    )
    note = " The inputs must also agree on the batch size." if len(specs) > 1 else ""
    return f"The inputs don't fit the model, however the batch is split: {'; '.join(lines)}.{note}"


def _run_in_pieces(trace: LoweredModule, tensors: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
    if problem := trace.signature.layout_problem(tensors):
        raise InputError(problem)
    pieces = [
        [tensor] * count if axis is None else tensor.tensor_split(count, axis)
        for tensor, axis in zip(tensors, _batching(trace).inputs, strict=True)
    ]
    for index in trace.signature.addressed_inputs:  # These must start at the start of their memory.
        pieces[index] = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces[index]]
    results = zip(*map(trace.run_flat, zip(*pieces, strict=True)), strict=True)
    return [
        parts[0] if axis is None else torch.cat(parts, axis)  # The former are the checks, which have all passed.
        for parts, axis in zip(results, _batching(trace).outputs, strict=True)
    ]
