"""Maps a model's nested arguments and results to the flat tensors of a graph or an engine, and back."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from fx2trt.core import conditions, structure, updates
from fx2trt.core.conditions import Condition
from fx2trt.core.structure import Constant, Container, Number, Slot, Structure
from fx2trt.core.torch_compat import assert_on_device
from fx2trt.core.updates import Updates
from fx2trt.errors import ExecutionError, InputError, PathError

T = TypeVar("T")

ENGINE_DTYPES = {torch.float64: torch.float32, torch.int16: torch.int32}
"""The dtype that an engine takes and returns in place of each dtype that TensorRT does not support."""

Placement = tuple[int, ...] | torch.device
"""The device of an output: either that of the inputs at these flat positions, or one that the model chose explicitly.

A CUDA device without an index means the engine's GPU.
"""
_CPU = torch.device("cpu")


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """Views a complex tensor as a real one with a last axis of size 2. Real tensors are returned unchanged."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_tensor(part: Structure) -> bool:
    return isinstance(part, Slot) and not part.is_number


def _shared_device(tensors: Sequence[torch.Tensor], positions: Iterable[int]) -> torch.device:
    """Returns the device of the result of an op on the tensors at `positions`: a GPU takes precedence over the CPU."""
    for position in positions:
        if not tensors[position].is_cpu:
            return tensors[position].device
    return _CPU


def _available(device: torch.device, engine_device: torch.device) -> torch.device:
    """Returns `device`, or the engine's device if that GPU is missing, as for an archive from a larger machine."""
    if device.type != "cuda":
        return device
    is_engine_gpu = device.index is None and engine_device.type == "cuda"
    return engine_device if is_engine_gpu or (device.index or 0) >= torch.cuda.device_count() else device


def _copy_without_grad(target: torch.Tensor, value: torch.Tensor) -> None:
    if target.requires_grad or value.requires_grad:  # Entering the mode costs more than a small copy.
        with torch.no_grad():
            target.copy_(value)
    else:
        target.copy_(value)


def _rebuild(result: Structure, leaves: Sequence[torch.Tensor]) -> Any:
    return structure.rebuild(result, iter(leaves))


@dataclass(frozen=True)
class Parameters:
    """The arguments that a model was traced with."""

    positional: tuple[str, ...]
    """The names of the parameters that can be passed by position."""
    arguments: dict[str, Structure]
    defaults: dict[str, Constant]

    @property
    def paths(self) -> list[str]:
        """The access path of each input tensor, such as `extra['bias']`."""
        return [slot.path for slot in self.slots]

    @property
    def slots(self) -> list[Slot]:
        return [slot for argument in self.arguments.values() for slot in structure.slots(argument)]

    @functools.cached_property
    def nodes(self) -> list[Structure]:
        """Every argument, each followed by the containers, tensors and constants inside it."""
        return list(updates.nodes(self.arguments.values()))

    @functools.cached_property
    def bare_count(self) -> int:
        """The number of arguments if all are plain tensors that can be passed by position, and otherwise -1."""
        names = tuple(self.arguments)
        is_bare = names == self.positional[: len(names)] and all(map(_is_tensor, self.arguments.values()))
        return len(names) if is_bare else -1

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """Returns the tensors of a call. Raises InputError if its structure differs from the traced call's."""
        if len(args) > len(self.positional):
            raise InputError(f"Got {len(args)} positional arguments. {self._usage()}")
        given = dict(kwargs)
        for position, value in enumerate(args):
            if (name := self.positional[position]) in given:
                raise InputError(f"Argument {name!r} was given both by position and by keyword.")
            given[name] = value
        tensors: list[torch.Tensor] = []
        for name, argument in self.arguments.items():
            if name in given:
                structure.collect(argument, given.pop(name), tensors)
            elif name not in self.defaults:
                raise InputError(f"Argument {name!r} is missing. {self._usage()}")
            elif isinstance(argument, Number):
                tensors.append(argument.as_tensor(self.defaults[name].value))
            elif not structure.same_structure(argument, self.defaults[name]):
                raise InputError(f"Argument {name!r} can't be left to its default. {self._usage()}")
        for name, value in given.items():
            if not (name in self.defaults and self.defaults[name].admits(value)):
                raise InputError(f"Argument {name!r} was not part of the example. {self._usage()}")
        return tensors

    def _usage(self) -> str:
        return f"The model was traced with the arguments ({', '.join(self.arguments)})."


@dataclass(frozen=True)
class Signature:
    """The flat calling convention of a traced or lowered model.

    Inputs are the tensors of the arguments, then the `state`. Outputs are the leaves of the result, which include
    the tensors that the model stores in its arguments, then a boolean vector if there are `value_checks`, and then
    one new value for each entry of `writes`.
    """

    parameters: Parameters
    result: Structure
    state: tuple[str, ...] = ()
    """The names of the buffers that the model mutates."""
    writes: tuple[int, ...] = ()
    """The positions of the flat inputs that the model mutates."""
    cast_inputs: tuple[tuple[int, torch.dtype], ...] = ()
    """The position and original dtype of each flat input that is cast to a dtype that TensorRT supports."""
    cast_outputs: tuple[tuple[int, torch.dtype], ...] = ()
    complex_inputs: tuple[tuple[int, torch.dtype], ...] = ()
    """The position and dtype of each complex flat input. It is viewed as real before `cast_inputs` is applied."""
    complex_outputs: tuple[int, ...] = ()
    addressed_inputs: tuple[int, ...] = ()
    """The positions of the flat inputs whose storage the model reads directly, as with `as_strided`."""
    placement: tuple[Placement, ...] = ()
    """The device of each flat output. Empty if the model uses one device, so outputs follow the arguments."""
    conditions: tuple[Condition, ...] = ()
    """What a call must have in common with the example because the model depends on it, such as a dict's order."""
    result_order: tuple[tuple[int, int], ...] = ()
    """The position of each dict in the result that takes its order from an argument, and that of the argument."""
    value_checks: tuple[str, ...] = ()
    """For each condition on tensor values that the traced path depends on, the error message if it does not hold."""
    capacity_checks: int = 0
    """How many of the last `value_checks` keep the writes to a KV cache within its capacity."""
    returned_inputs: tuple[tuple[int, int], ...] = ()
    """The position of each result that is a mutated argument itself, and the flat position of that argument."""
    repeats: tuple[tuple[int, int], ...] = ()
    """The position of each result that the engine leaves out, and of the new value among the outputs that equals it."""
    in_place: tuple[int, ...] = ()
    """The `writes` that the engine makes itself, to the memory of its input."""

    @functools.cached_property
    def checks_position(self) -> int:
        """The position of the flat output that says which of the `value_checks` hold, if there are any."""
        return len(structure.slots(self.result))

    @functools.cached_property
    def _output_count(self) -> int:
        return len(self.output_paths)

    @functools.cached_property
    def _has_shared_results(self) -> bool:
        """Whether a result is an argument, or repeats the same new value as another result."""
        return bool(self.returned_inputs) or len({source for _, source in self.repeats}) < len(self.repeats)

    def without_checks(self, outputs: Sequence[T]) -> list[T]:
        """Given one item for each flat output, leaves out that of the `value_checks`."""
        return [x for index, x in enumerate(outputs) if not (self.value_checks and index == self.checks_position)]

    @property
    def input_paths(self) -> list[str]:
        return [*self.parameters.paths, *self.state]

    @property
    def output_paths(self) -> list[str]:
        inputs = self.input_paths
        results = [slot.path for slot in structure.slots(self.result)]
        results += ["the checks on tensor values"] if self.value_checks else []
        return [*results, *(f"the new value of {inputs[index]}" for index in self.writes)]

    @property
    def engine_output_paths(self) -> list[str]:
        return [path for position, path in enumerate(self.output_paths) if position not in dict(self.repeats)]

    def with_capacity_checks(self, messages: Sequence[str]) -> "Signature":
        """Replaces the `capacity_checks`. Later outputs move if that adds or removes the output for all checks."""
        checks = (*self.value_checks[: len(self.value_checks) - self.capacity_checks], *messages)
        position, shift = self.checks_position, bool(checks) - bool(self.value_checks)
        placement = list(self.placement)
        placement[position : position + bool(self.value_checks)] = [()] * bool(checks and placement)

        def moved(index: int) -> int:
            return index + shift if index >= position else index

        return replace(
            self,
            value_checks=checks,
            capacity_checks=len(messages),
            cast_outputs=tuple((moved(index), dtype) for index, dtype in self.cast_outputs),
            complex_outputs=tuple(map(moved, self.complex_outputs)),
            placement=tuple(placement),
        )

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether inputs and outputs pass through unchanged, without casts, state, mutation or device moves."""
        return not (self._is_adapted or self.state or self.writes)

    @functools.cached_property
    def only_writes(self) -> bool:
        """Whether a call would be direct, but for new values that are copied to the state or to arguments afterward."""
        # Without a tensor among the arguments, the outputs go to the CPU.
        return bool(self.writes and self.parameters.slots) and not (self._is_adapted or self.in_place)

    @property
    def _is_adapted(self) -> bool:
        casts = (self.cast_inputs, self.cast_outputs, self.complex_inputs, self.complex_outputs)
        chooses_device = any(isinstance(place, torch.device) for place in self.placement)
        return any((*casts, self.addressed_inputs, self.value_checks, chooses_device, self._needs_objects))

    @property
    def _needs_objects(self) -> bool:
        return bool(self.conditions or self.result_order) or isinstance(self.result, Updates)

    @property
    def returned(self) -> Structure:
        """The structure of what the model returns, without its updates to the arguments."""
        return self.result.children["result"] if isinstance(self.result, Updates) else self.result

    def check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Checks the `conditions` on a call that `parameters.flatten` accepts. Returns the objects for `finish`."""
        if not self._needs_objects:
            return []
        parameters = self.parameters
        given = dict(zip(parameters.positional, args, strict=False), **kwargs)
        objects = [*updates.objects_of(parameters.arguments, given), kwargs]
        if isinstance(self.result, Updates):
            updates.check_targets(self.result, parameters.nodes, objects)
        conditions.check(self.conditions, parameters.nodes, objects)
        return objects

    @functools.cached_property
    def _outputs_by_place(self) -> dict[Placement, list[int]]:
        """The flat outputs with each `placement`, with defaults filled in. Python numbers are read on the CPU."""
        on_cpu = [slot.is_number for slot in structure.slots(self.result)] + [True] * bool(self.value_checks)
        places = self.placement or [tuple(range(len(self.parameters.paths)))] * len(self.output_paths)
        grouped: dict[Placement, list[int]] = {}
        for index, place in enumerate(places):
            grouped.setdefault(() if index < len(on_cpu) and on_cpu[index] else place, []).append(index)
        return grouped

    def move_outputs(
        self, outputs: list[torch.Tensor], count: int, inputs: Sequence[torch.Tensor], engine_device: torch.device
    ) -> None:
        """Moves each of the first `count` flat outputs to the device on which eager PyTorch would put it."""
        for place, positions in self._outputs_by_place.items():
            device = _shared_device(inputs, place) if isinstance(place, tuple) else _available(place, engine_device)
            for position in positions if device != engine_device else ():
                if position < count:
                    outputs[position] = outputs[position].to(device)

    @functools.cached_property
    def pack(self) -> Callable[[Sequence[torch.Tensor]], Any]:
        """A function that builds the result from its leaves, with fast paths for a tensor and a tuple of tensors."""
        result = self.result
        if _is_tensor(result):
            return operator.itemgetter(0)
        if isinstance(result, Container) and result.type is tuple and all(map(_is_tensor, result.children.values())):
            return tuple
        return functools.partial(_rebuild, result)

    def graph_inputs(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Converts the flat `inputs` to the dtypes that a graph or an engine takes."""
        if self.addressed_inputs and (rejection := self.layout_problem(inputs)):
            raise InputError(rejection)
        inputs = list(inputs)
        for index, dtype in self.complex_inputs:
            inputs[index] = as_pairs(self._checked(inputs, index, dtype))
        for index, dtype in self.cast_inputs:
            inputs[index] = self._checked(inputs, index, dtype).to(ENGINE_DTYPES[dtype])
        return inputs

    def layout_problem(self, inputs: Sequence[torch.Tensor]) -> str | None:
        for index in self.addressed_inputs:
            if not inputs[index].is_contiguous() or inputs[index].storage_offset():
                return (
                    f"The model addresses the memory of {self.input_paths[index]}, which is a view with strides or "
                    "an offset of its own. An engine sees values only, so pass a contiguous copy."
                )
        return None

    def _checked(self, inputs: Sequence[torch.Tensor], index: int, dtype: torch.dtype) -> torch.Tensor:
        if inputs[index].dtype != dtype:
            raise InputError(f"{self.input_paths[index]} is {inputs[index].dtype}, but must be {dtype}.")
        return inputs[index]

    def call(self, graph: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Calls a graph or an engine on flat inputs and returns flat outputs, both in the model's original dtypes.

        Raises PathError if the inputs take another path through the model than the traced one.
        """
        outputs = self.call_unchecked(graph, inputs)
        if self.value_checks and False in (results := outputs[self.checks_position].tolist()):
            raise PathError(self.value_checks[results.index(False)])
        return outputs

    def call_unchecked(self, graph: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Like `call`, but returns what the traced path computes even for inputs that take another one."""
        in_capture = (
            bool(self.value_checks) and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        )
        if in_capture and len(self.value_checks) > self.capacity_checks:
            raise ExecutionError(
                "This model can't be captured in a CUDA graph, because each call checks tensor values on the host, "
                "which a replay would leave out. Use cuda_graph_batch_size instead."
            )
        result = graph(*self.graph_inputs(inputs))
        outputs = [result] if isinstance(result, torch.Tensor) else list(result)
        self._insert_repeats(outputs)
        for index, dtype in self.cast_outputs:
            outputs[index] = outputs[index].to(dtype)
        for index in self.complex_outputs:
            outputs[index] = torch.view_as_complex(outputs[index].contiguous())
        if in_capture:  # A replay can't raise, so it fails as PyTorch's own indexing does on a GPU.
            assert_on_device(outputs[self.checks_position].all())
            outputs[self.checks_position] = torch.ones(len(self.value_checks), dtype=torch.bool, device=_CPU)
        elif self.value_checks:
            outputs[self.checks_position] = outputs[self.checks_position].cpu()
        return outputs

    def _insert_repeats(self, outputs: list[torch.Tensor]) -> None:
        """Adds the results that an engine leaves out of its `outputs`."""
        for position, source in self.repeats:  # The new values come last, so they are counted from the end.
            outputs.insert(position, outputs[source - self._output_count])

    def finish(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], objects: Sequence[Any] = ()
    ) -> Any:
        """Updates the inputs and the argument `objects` that the model mutates, and returns its structured result."""
        if self.writes:
            self.refuse_shared_memory(inputs)
            outputs = self._write(inputs, outputs)
        if not objects:
            return _rebuild(self.result, outputs)
        parts, traced = self.parameters.nodes, self.result
        orders = {position: conditions.keys_at(place, parts, objects) for position, place in self.result_order}
        if isinstance(traced, Updates):
            result = updates.apply(traced, outputs, parts, objects)
        else:
            result = _rebuild(traced, outputs)
        for position, value in enumerate(updates.objects_of({0: self.returned}, {0: result}) if orders else ()):
            for key in conditions.in_order_of(value, orders[position]) if position in orders else ():
                value[key] = value.pop(key)
        return result

    def finish_writes(self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        """A faster `finish` for a call that `only_writes`. It takes an engine's outputs, which share no memory."""
        self.refuse_shared_memory(inputs)
        self._insert_repeats(outputs)
        if self._has_shared_results:
            return self.pack(self._write(inputs, outputs))
        for index in self.writes[::-1]:
            _copy_without_grad(inputs[index], outputs.pop())
        return self.pack(outputs)

    def _write(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Gives the mutated `inputs` their new values, and returns the other outputs."""
        count, returned = len(outputs) - len(self.writes), dict(self.returned_inputs)
        taken = {inputs[index].untyped_storage() for index in self.writes}
        # An output can be an input, which the writes would change, or another output. Those are cloned first.
        copies = []
        for position, index in enumerate(self.writes, count):
            if (value := outputs[position]) is not inputs[index]:
                copies.append((inputs[index], value.clone() if value.untyped_storage() in taken else value))
        results = list(outputs[:count])
        for position, output in enumerate(results):
            if position in returned:
                results[position] = inputs[returned[position]]
            elif (storage := output.untyped_storage()) in taken:
                results[position] = output.clone()
            else:
                taken.add(storage)
        for target, value in copies:
            _copy_without_grad(target, value)
        if self.in_place:
            torch.autograd.graph.increment_version([inputs[index] for index in self.in_place])
        return results

    def refuse_shared_memory(self, inputs: Sequence[torch.Tensor]) -> None:
        """Raises InputError if a mutated input shares memory with another. An engine may write, so call this first."""
        firsts: dict[torch.UntypedStorage, int] = {}
        for index, tensor in enumerate(inputs if self.writes else ()):
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:  # Others are rejected later.
                first = firsts.setdefault(tensor.untyped_storage(), index)
                if first != index and (first in self.writes or index in self.writes):
                    written, other = (first, index) if first in self.writes else (index, first)
                    raise InputError(
                        f"The model writes to {self.input_paths[written]}, which shares memory with "
                        f"{self.input_paths[other]}. Pass a clone of one of them."
                    )
