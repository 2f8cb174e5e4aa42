"""Wraps a model and its example inputs as a function from flat tensors to flat tensors."""

import contextlib
import copy
import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.nn.modules.lazy import LazyModuleMixin

from fx2trt.core import structure, updates
from fx2trt.core.origin import Origin
from fx2trt.core.random_numbers import OwnGenerators
from fx2trt.core.signature import Parameters, Signature
from fx2trt.core.specs import InputTensorSpec
from fx2trt.core.structure import Constant, Container, Slot, Structure
from fx2trt.errors import EagerError, Fx2TrtError, InputError, UnsupportedError, warn
from fx2trt.tracer.eager.attributes import Path, values_in
from fx2trt.tracer.eager.input_copies import copies_as_given
from fx2trt.tracer.eager.model_copy import cloned, private_copy
from fx2trt.tracer.eager.models import Model as Model
from fx2trt.tracer.eager.models import as_module
from fx2trt.tracer.eager.reference import OwnRandomNumbers, gpus_of, reference_kernels
from fx2trt.tracer.eager.shared_weights import SharedWrite, is_worth_sharing, refusing_writes
from fx2trt.tracer.eager.state_carrier import StateCarrier
from fx2trt.tracer.ir import origin
from fx2trt.tracer.torch_compat.api import FakeTensor

if TYPE_CHECKING:
    from fx2trt.tracer.eager.leaf_modules import Leaves


@dataclass(frozen=True)
class EagerRun:
    """The results and side effects of one call in eager PyTorch."""

    result: Structure
    outputs: list[torch.Tensor]
    after: dict[str, torch.Tensor]
    """The inputs, by path, and the model's buffers, by name, after the call."""

    def flat_outputs(self, signature: Signature) -> list[torch.Tensor] | None:
        """The outputs expected of a graph or engine with `signature`, or None if the result's structure differs."""
        if isinstance(signature.result, updates.Updates) or isinstance(self.result, updates.Updates):
            arguments, inputs = signature.parameters.arguments, [self.after[x] for x in signature.parameters.paths]
            outputs = updates.expected_outputs(arguments, signature.result, self.result, inputs, self.outputs)
        else:
            outputs = _align(signature.result, self.result, iter(self.outputs))
        if outputs is None:
            return None
        if signature.value_checks:
            outputs = [*outputs, torch.ones(len(signature.value_checks), dtype=torch.bool, device="cpu")]
        return outputs + [self.after[signature.input_paths[index]] for index in signature.writes]


def _align(traced: Structure, eager: Structure, tensors: Iterator[torch.Tensor]) -> list[torch.Tensor] | None:
    if isinstance(traced, Slot) and traced.is_number:
        number = eager.value if isinstance(eager, Constant) else None
        return [torch.tensor(number, device="cpu")] if isinstance(number, int | float | complex) else None
    if isinstance(traced, Container) and isinstance(eager, Container):
        if traced.type is not eager.type or list(traced.children) != list(eager.children):
            return None
        parts = [_align(child, eager.children[key], tensors) for key, child in traced.children.items()]
        return None if any(part is None for part in parts) else [t for part in parts for t in part or ()]
    if not structure.same_structure(traced, eager):
        return None
    return [next(tensors)] if isinstance(traced, Slot) else []


class Example:
    """A validated model with its example arguments, which can be called on other tensors in the same structure."""

    carrier: StateCarrier | None = None
    """Set by tracing, if a call changes the model in ways that export can't follow."""
    shared_state: Collection[Path] = ()
    """The paths of the tensors that other traces read, which are state even if this one only writes them."""
    stored_numbers: frozenset[Path] = frozenset()
    """Set by tracing: where a call leaves Python numbers that come from its inputs or their sizes."""
    traced_gpus: frozenset[torch.device] = frozenset()
    """The GPUs that the model used during tracing, which may differ from those of its inputs and weights."""
    repeats_updates = True
    """False for the classic tracer, whose engines have exactly the tensors of the model's result as outputs."""
    reads_values = True
    """Whether Python code may read tensor values. False for the classic tracer, whose engines nothing would check."""
    fixes_counts = False
    """Whether a trip count or a Python int that depends on input values is fixed and checked, instead of refused."""
    outcomes: Mapping[Origin, Sequence[int]] = {}
    """What the reads of tensor values at each line return in a trace, if that is not to follow from `tensors`."""
    leaf_modules: "Leaves"
    """Set by tracing, for the traces that size probing adds."""
    ties: Mapping[int, int] = {}
    """Maps a flat input to the one that the model gets in its place, because it depends on their being one tensor."""

    def __init__(self, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> None:
        self.program = model if isinstance(model, ExportedProgram) else None
        self.original = as_module(model)
        """The caller's model, whose modules the options may name. It is never called or changed."""
        _validate(self.original, args, kwargs)
        self.model = private_copy(self.original)
        """The copy that is traced and run. Its tensors share their memory with the original's."""
        self.mutable_weights: set[Hashable] = set()
        """The storages of the weights that can be replaced after lowering, so Python must not take their values."""
        self.read_weights: set[Hashable] = set()
        """Those of them whose values it has asked for."""
        self.known_matmuls: dict[Any, Any] = {}
        """The matmuls whose arguments the real kernels have accepted, for `skip_repeated_matmuls`."""
        self._positional_count = len(args)
        self._kwargs = dict(kwargs or {})
        self.tensors: list[torch.Tensor] = []
        positional, defaults = _parameters_of(self.model, len(args))
        given = dict(zip(positional, args, strict=False))
        if twice := given.keys() & self._kwargs.keys():
            raise InputError(f"The example passes {twice.pop()!r} both by position and by keyword.")
        arguments = {
            name: structure.flatten(value, name, self.tensors) for name, value in {**given, **self._kwargs}.items()
        }
        self.parameters = Parameters(positional, arguments, defaults)
        self.given = self.tensors
        """The caller's own tensors, even after `resized_to`."""
        for path, tensor in zip(self.parameters.paths, self.tensors, strict=True):
            if tensor.layout != torch.strided or tensor.is_nested:
                raise UnsupportedError(f"{path} is a sparse or nested tensor; TensorRT supports only dense tensors.")

    @property
    def has_data(self) -> bool:
        """Whether the inputs hold real data, unlike fake or meta tensors."""
        return not any(isinstance(tensor, FakeTensor) or tensor.is_meta for tensor in self.tensors)

    def keywords_missing_from(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The example's keyword arguments that are missing from `args` and `kwargs`."""
        given = {*self.parameters.positional[: len(args)], *kwargs}
        return {name: value for name, value in self._kwargs.items() if name not in given}

    def resized_to(self, specs: Sequence[InputTensorSpec]) -> "Example":
        """Returns a copy of this example with its tensors resized to the opt shapes of `specs`."""
        fitted = copy.copy(self)
        fitted.tensors = [
            resized(tensor, spec.range_in(0)[1]) if tensor.ndim == len(spec.shape) else tensor
            for tensor, spec in zip(self.tensors, specs, strict=True)
        ]
        return fitted

    def call(self, tensors: Sequence[torch.Tensor]) -> tuple[Structure, list[Any]]:
        """Like `call_once`, but the model's state is kept in the buffers of the `carrier`, if there is one."""
        return self.carrier.call(self.model, self.call_once, tensors) if self.carrier else self.call_once(tensors)

    def call_once(self, tensors: Sequence[torch.Tensor]) -> tuple[Structure, list[Any]]:
        """Calls the model, and returns the structure and the leaves of its result and its argument updates."""
        remaining = (tensors[self.ties.get(index, index)] for index in range(len(tensors)))
        values = {name: structure.rebuild(part, remaining) for name, part in self.parameters.arguments.items()}
        recording = updates.Recording(self.parameters.arguments, values)
        result, leaves = recording.finish(returned := self.invoke(values))
        if any(isinstance(tensor, FakeTensor) for tensor in tensors):
            held = values_in(self.model).items()
            self.stored_numbers |= {path for path, value in held if type(value) in structure.SYMBOLIC}
        if self.repeats_updates or not isinstance(result, updates.Updates):
            return result, leaves
        if result.entries("assigned"):
            warn(
                "The model adds, removes or replaces entries of its arguments. The traced graph leaves the caller's "
                "containers as they are, so take such entries from the result, or use lower_to_trt."
            )
        leaves = []
        return structure.flatten(returned, "output", leaves), leaves

    def invoke(self, values: Mapping[str, Any]) -> Any:
        """Calls the model on a value for each argument, passing each by position or keyword as the example does."""
        count = self._positional_count
        return self.model(*list(values.values())[:count], **dict(list(values.items())[count:]))

    def run(
        self, tensors: Sequence[torch.Tensor], *, copy_parameters: bool = False, as_given: bool = False
    ) -> EagerRun:
        """Calls the model in eval mode, leaving the model, `tensors` and the RNG state unchanged.

        On a GPU it computes without TF32, and an invalid index raises EagerError instead of a device-side assert.
        With `as_given`, the model sees the strides of `tensors` and the memory that they share.
        With `copy_parameters`, it may write to its parameters too. Large ones are copied only if it tries to.
        """

        def attempt(copy_parameter: Callable[[torch.Tensor], torch.Tensor] | None) -> EagerRun:
            copies = copies_as_given(tensors) if as_given else [tensor.detach().clone() for tensor in tensors]
            with temporary_eval(self.model):
                _copy_state(self.model, copy_parameter)
                return self.run_in_place(copies)

        if copy_parameters and is_worth_sharing(self.model):
            with contextlib.suppress(SharedWrite), refusing_writes(self.model):
                return attempt(torch.Tensor.detach)  # A new tensor, since the model may assign to its `data`.
        return attempt(cloned if copy_parameters else None)

    def run_in_place(self, copies: Sequence[torch.Tensor]) -> EagerRun:
        """Calls the model as it is, which may change both it and `copies`."""
        with eager_reference(copies, self.model, self.traced_gpus):
            try:
                result, outputs = self.call(copies)
            except Fx2TrtError:
                raise
            except Exception as error:
                shapes = ", ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in copies)
                raise EagerError(
                    f"The model fails in plain PyTorch on the inputs [{shapes}], so it can't be lowered: "
                    f"{type(error).__name__}: {error}{origin.origin_of_error(error).cite()}"
                ) from error
            after = dict(self.model.named_buffers(remove_duplicate=False))
            after.update(self.model.named_parameters(remove_duplicate=False))
        return EagerRun(result, outputs, {**after, **dict(zip(self.parameters.paths, copies, strict=True))})


def _validate(model: nn.Module, args: object, kwargs: object) -> None:
    if isinstance(args, torch.Tensor):
        raise InputError("The example inputs must be a sequence of arguments, not a bare tensor: write [x] for x.")
    if not isinstance(args, list | tuple):
        hint = " Pass keyword arguments as kwarg_inputs." if isinstance(args, Mapping) else ""
        raise InputError(f"The example inputs must be a list or tuple, not {type(args).__name__}.{hint}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwarg_inputs must be a dict, not {type(kwargs).__name__}.")
    # A lazy module changes its class in its first call, even if its weights were loaded.
    changes_class = any(isinstance(part, LazyModuleMixin) and part.cls_to_become for part in model.modules())
    if changes_class or any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise InputError("The model has lazy modules or parameters that are not initialized. Call it once first.")


def _parameters_of(model: nn.Module, positional_count: int) -> tuple[tuple[str, ...], dict[str, Constant]]:
    names, defaults, variadic = [], {}, "input"
    for name, parameter in inspect.signature(model.forward).parameters.items():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name)
        if parameter.kind is parameter.VAR_POSITIONAL:
            variadic = name
        if isinstance(parameter.default, bool | int | float | str | None):
            defaults[name] = Constant(name, parameter.default)
    names += [f"{variadic}_{index}" for index in range(positional_count - len(names))]
    return tuple(names), defaults


def set_eval(model: nn.Module) -> None:
    """Sets the flags of eval mode directly, since `eval()` may be overridden to merge weights, or to raise."""
    for module in model.modules():
        module.training = False
        if isinstance(module, nn.TransformerEncoder):  # Its fast path can't be traced, and zeroes the padding.
            module.use_nested_tensor = False


@contextlib.contextmanager
def temporary_eval(model: nn.Module) -> Iterator[None]:
    """Puts `model` in eval mode, and afterward restores the mode and all attributes of its modules."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [part for holder in holders for part in holder.values() if isinstance(part, dict | list | set)]
    saved = [dict(holder) if isinstance(holder, dict) else list(holder) for holder in holders]
    set_eval(model)
    try:
        yield
    finally:
        for holder, content in zip(holders, saved, strict=True):
            if not (holder or content) or _is_unchanged(holder, content):  # It may be frozen, like a diffusers config.
                continue
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(content)


@contextlib.contextmanager
def eager_reference(
    tensors: Sequence[torch.Tensor], module: nn.Module | None = None, gpus: Iterable[torch.device] = ()
) -> Iterator[OwnGenerators]:
    """The context for running `module` on `tensors` in eager, whether the user gave them or they were generated.

    It disables gradients and has its own random numbers. If a GPU is used, or `gpus` names one, CUDA ops compute
    without TF32 and raise an exception where they would fail a device-side assert.
    """
    used = {*gpus, *gpus_of(tensors, module)}
    mode = OwnRandomNumbers()
    with torch.no_grad(), mode.active(), reference_kernels(used):
        yield mode.generators


def _is_unchanged(holder: Any, content: Any) -> bool:
    if len(holder) != len(content) or not all(map(operator.is_, holder, content)):
        return False
    return not isinstance(holder, dict) or all(map(operator.is_, holder.values(), content.values()))


def _copy_state(model: nn.Module, copy_parameter: Callable[[torch.Tensor], torch.Tensor] | None) -> None:
    """Replaces the tensors that `model` might mutate with copies. An enclosing `temporary_eval` undoes this."""
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        # Buffers and parameters live in dicts among the module's attributes.
        holders: list[Any] = [vars(module), *(part for part in vars(module).values() if isinstance(part, dict | list))]
        for holder in holders:
            for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                copy_of = copy_parameter if isinstance(value, nn.Parameter) else cloned
                if isinstance(value, torch.Tensor) and copy_of:
                    if value not in copies:
                        copies[value] = copy_of(value)
                    holder[key] = copies[value]


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Truncates or tiles `tensor` to `shape`, so that it holds only values that the model accepts."""
    if not tensor.numel():
        return tensor.new_zeros(tuple(shape))
    for axis, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=True)):
        if size != wanted:
            tensor = tensor.index_select(axis, torch.arange(wanted, device=tensor.device) % size)
    return tensor


def run_at(
    example: Example, shapes: Sequence[Sequence[int]], *, copy_parameters: bool = False
) -> tuple[list[torch.Tensor], EagerRun] | None:
    """Runs the model on inputs resized to `shapes`. Returns the inputs and the run, or None if the model fails."""
    tensors = [resized(tensor.detach(), shape) for tensor, shape in zip(example.tensors, shapes, strict=True)]
    # Integers may be indices or lengths that the new shapes have put out of range.
    for fill in (None, 0, 1):
        if fill is not None:
            tensors = [t if t.is_floating_point() or t.is_complex() else torch.full_like(t, fill) for t in tensors]
        with contextlib.suppress(EagerError):
            return tensors, example.run(tensors, copy_parameters=copy_parameters)
    return None
