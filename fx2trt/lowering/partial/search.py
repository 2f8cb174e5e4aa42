"""Finds the outermost submodules that can be captured, and says why the others stay in PyTorch."""

import contextlib
import glob
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import nn

from fx2trt.core.origin import Origin
from fx2trt.core.precision import KeptNode
from fx2trt.core.snapshot import is_inert_hook, is_reparametrization
from fx2trt.core.specs import InputTensorSpec, within
from fx2trt.errors import (
    AccuracyError,
    BuildError,
    EagerError,
    FallbackWarning,
    InputError,
    NoEffectWarning,
    ProfileClampedWarning,
    UnsupportedError,
    holding_warnings,
    warn,
)
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.partial import ranges
from fx2trt.lowering.partial.recording import Call, Form, Recording
from fx2trt.lowering.partial.runs import Runs
from fx2trt.lowering.partial.selection import Selection
from fx2trt.lowering.weight_selection import named_weights, names_within
from fx2trt.runtime.lowered_call import Autocast
from fx2trt.splitting.data_ranges import DATA_DEPENDENT
from fx2trt.tracer.eager.example import Example, resized
from fx2trt.tracer.eager.model_copy import private_copy
from fx2trt.tracer.torch_compat.api import FORWARD_HOOK_ATTRIBUTES


class Result(Protocol):
    """A lowered module or a report."""

    @property
    def engines(self) -> Sequence[object]: ...

    @property
    def kept_in_torch(self) -> Sequence[KeptNode]: ...


T = TypeVar("T", bound=Result)
TOO_SMALL = "it is too small to be worth an engine"
_NOT_CALLED = "the model does not call it on the given inputs"
_PER_IMAGE = "it selects from lists, whose lengths and numbers an engine would have to fix"
_MIN_CHEAP_OPS = 8


@dataclass(frozen=True)
class Found(Generic[T]):
    """What `attempt` returned for one form of call of a submodule."""

    path: str
    result: T
    autocast: Autocast
    dim_orders: Mapping[int, tuple[int, ...]]
    multiply_adds: int
    """Those of all such calls that the model makes on the example."""


class Search(Generic[T]):
    """Calls `attempt`, which lowers or explains a whole module, on submodules from the outside in."""

    whole_is_verified = True
    """Whether the results are verified together afterward. If not, each gets `compare` and a self-check."""

    def __init__(
        self,
        runs: Runs,
        options: LoweringOptions,
        attempt: Callable[[nn.Module, Sequence[Any], LoweringOptions], T],
    ) -> None:
        self.runs, self.options, self._attempt = runs, options, attempt
        self._keep_fp32 = Selection(runs.original, options.graph.keep_fp32, "keep_fp32")
        self._keep_in_torch = Selection(runs.original, options.graph.keep_in_torch, "keep_in_torch")
        self._mutable = list(named_weights(runs.original, options.graph.mutable_weights))
        self.survey = runs.survey()
        self._called = set(map(runs.model.get_submodule, self.survey.calls))
        self.found: list[Found[T]] = []
        self.kept: list[KeptNode] = []
        """The submodules that stay in PyTorch, each with its path as the `node` and its class as the `op`."""
        self._closed: set[str] = set()
        """The submodules whose inner calls need no engines of their own."""

    def run(self, cause: UnsupportedError) -> None:
        """Fills `found` and `kept`. `cause` says why the model itself runs as Python."""
        if self.options.graph.names_tensors:
            raise UnsupportedError(f"input_names and output_names need a model that is captured as a whole. {cause}")
        self.kept.append(kept_for(cause, self.runs.model, ""))
        pending = list(self.survey.calls)
        while pending := [path for path in pending if self._open_calls(self.survey, path)]:
            # A submodule waits for those that call it. If some call each other, the one that returned last goes first.
            waiting = set(pending)
            ready = [p for p in pending if not any(c.callers & waiting for c in self._open_calls(self.survey, p))]
            ready = ready or pending[-1:]
            pending = [path for path in pending if path not in ready]
            self._try_all([path for path in ready if not self._is_ruled_out(path)])
        self._list_uncalled(self.runs.model, "")
        order = {path: index for index, path in enumerate(self.survey.calls)}
        self.found.sort(key=lambda found: order[found.path])

    def _list_uncalled(self, module: nn.Module, path: str) -> None:
        """Lists the layers that no run has reached, since another input may."""
        prefix = f"{path}." * bool(path)
        if path in self._closed or next(module.parameters(), None) is None:
            return
        if any(part in self._called for part in module.modules()) or not path:
            for name, child in module.named_children():
                self._list_uncalled(child, prefix + name)
        else:
            self.kept.append(KeptNode(path, type(module).__name__, Origin(module_path=path), _NOT_CALLED))

    def gains_from_parts(self, path: str, result: Result) -> bool:
        """Whether more layers would run in engines if the module at `path` ran as Python, although it is captured."""
        return self.survey.runs[0].own_layers[path] < len(stranded_layers(result))

    def _open_calls(self, recording: Recording, path: str) -> list[Call]:
        return [call for call in recording.calls.get(path, ()) if self._closed.isdisjoint(call.callers)]

    def _is_ruled_out(self, path: str) -> bool:
        module, calls, graph = (
            self.runs.model.get_submodule(path),
            self._open_calls(self.survey, path),
            self.options.graph,
        )
        least = graph.min_acc_module_size
        if self._keep_in_torch.covers(path):
            final = "keep_in_torch names it"
        elif type(module) in (graph.leaf_module_list or ()):
            final = "leaf_module_list names its class"
        elif all(
            call.ops < (_MIN_CHEAP_OPS * (not call.matmuls) if least is None else max(least, 1)) for call in calls
        ):
            final = TOO_SMALL
        else:
            final = None
        if final:
            self._closed.add(path)
        reason = final or next(filter(None, (call.obstacle for call in calls)), None) or self._obstacle(path, module)
        if reason:
            self.kept.append(KeptNode(path, type(module).__name__, definition_of(module, path), reason))
        return bool(reason)

    def _obstacle(self, path: str, module: nn.Module) -> str | None:
        if not self.survey.runs[0].own_layers[path] and any(x.has_boxes_per_image for x in self.survey.calls[path]):
            return _PER_IMAGE  # Tracing and building it would show the same, but take longer than all the rest.
        for name, part in list(module.named_modules(prefix=path))[1:]:
            hooks = [hook for table in FORWARD_HOOK_ATTRIBUTES for hook in vars(part)[table].values()]
            if not all(is_reparametrization(hook) or is_inert_hook(hook) for hook in hooks):
                return f"{name} has a hook, which an engine would not call"
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        tensors = {**dict(self.runs.model.named_parameters()), **dict(self.runs.model.named_buffers())}
        return next((f"the model writes to {x}" for x in sorted(self.runs.written) if id(tensors[x]) in own), None)

    def _try_all(self, paths: Sequence[str]) -> None:
        """Runs the model again for the arguments of `paths`. Keeping those of all submodules would take much memory."""
        recording, calibration = Recording(paths), Recording(paths, keeps_all=True)
        for run in self.runs.successful:
            if paths if run.is_given else any(self._lacks_arguments(recording, path) for path in paths):
                with contextlib.suppress(*[EagerError] * (not run.is_given)):
                    self.runs.record(recording, run)
        for run in self.runs.calibration if paths else ():
            self.runs.record(calibration, run)
        for path in paths:
            module, kept, samples = (
                self.runs.model.get_submodule(path),
                *(self._forms(x, path) for x in (recording, calibration)),
            )
            try:
                forms = self._forms(self.survey, path).items()
                self.found += [
                    self._try(path, calls, kept.get(form, []), samples.get(form, [])) for form, calls in forms
                ]
                self._closed.add(path)
            except UnsupportedError as error:
                self.kept.append(kept_for(error, module, path))
            except (InputError, BuildError, AccuracyError) as error:
                error.args = (f"In the submodule {path} ({type(module).__name__}): {error}",)
                raise

    def _forms(self, recording: Recording, path: str) -> dict[Form, list[Call]]:
        forms: dict[Form, list[Call]] = {}
        for call in self._open_calls(recording, path):
            forms.setdefault(call.form, []).append(call)
        return forms

    def _lacks_arguments(self, recording: Recording, path: str) -> bool:
        kept = {call.form for call in self._open_calls(recording, path) if call.arguments and not _is_empty(call)}
        return not kept.issuperset(self._forms(self.survey, path))

    def _try(self, path: str, calls: Sequence[Call], kept: Sequence[Call], samples: Sequence[Call]) -> Found[T]:
        """Tries generous ranges for the sizes that depend on data, and then the ranges that were seen."""
        if not (kept := _without_empty([call for call in kept if call.arguments])):
            raise UnsupportedError("the model does not call it in the same way in every run")
        surveyed, shortfalls = self.runs.surveyed, [run.shortfall for run in self.runs.surveyed]
        widened = ranges.data_dependent_axes(calls, [run.shapes for run in surveyed])
        if any(run.repeats == 1 for run in self.runs.failed):  # The ends of the ranges are unknown.
            widened |= ranges.varying_axes(calls)
        if _is_empty(kept[0]):  # Nothing passed a threshold, so an example has to be made up.
            assert kept[0].arguments
            tensors = [resized(x, [size or 2 for size in x.shape]) for x in kept[0].arguments[1]]
            kept = [
                replace(
                    kept[0], shapes=tuple(tuple(x.shape) for x in tensors), arguments=(kept[0].arguments[0], tensors)
                )
            ]
        surveyed_calls = [self._at_requested_size(path, call) for call in calls]
        seen = [x for x in (*surveyed_calls, *(replace(x, run=0) for x in (*kept, *samples))) if not _is_empty(x)]

        def attempt(axes: set[ranges.Axis]) -> T:
            stated = self.options.graph.max_data_dependent_size
            specs = ranges.specs_for(seen, kept[0].shapes, shortfalls, axes, stated)
            return self._attempt_with(path, specs, kept, samples)

        orders = {index: order for call in calls for index, order in call.dim_orders.items()}
        work = sum(call.multiply_adds for call in calls if call.run == 0)
        suspected = {axis for axis in ranges.suspected_axes(calls) if axis[0] not in dict(widened)}
        for axes in [widened | suspected] * bool(suspected) + [widened] * bool(widened):
            with contextlib.suppress(UnsupportedError, BuildError, AccuracyError):
                return Found(path, attempt(axes), calls[0].form.autocast, orders, work)
        return Found(path, attempt(set()), calls[0].form.autocast, orders, work)

    def _at_requested_size(self, path: str, call: Call) -> Call:
        """`call` as it would be if its run had not been shrunk to save memory, where that is known."""
        return call

    def _attempt_with(
        self, path: str, specs: Sequence[InputTensorSpec], calls: Sequence[Call], samples: Sequence[Call]
    ) -> T:
        module = _as_traced(self.runs.model.get_submodule(path), calls[0].form.autocast)
        graph, (args, kwargs) = self.options.graph, calls[0].rebuild()
        keeps_fp32 = self._keep_fp32.covers(path)
        calibration = _as_inputs(module, [call for call in samples if not _is_empty(call)] or calls)
        options = self.options.with_graph(
            kwarg_inputs=kwargs,
            additional_inputs=_as_inputs(module, [call for call in calls[1:] if _fits(call, specs)]),
            input_specs=specs,
            calibration_inputs=calibration if self.runs.calibration and not keeps_fp32 else None,
            max_batch_size=None,
            explicit_batch_dimension=True,
            lower_precision=None if keeps_fp32 else graph.lower_precision,
            weight_precision=None if keeps_fp32 else graph.weight_precision,
            keep_fp32=self._keep_fp32.within(path, module),
            keep_in_torch=self._keep_in_torch.within(path, module),
            mutable_weights=list(map(glob.escape, names_within(path, self._mutable).values())),
        )
        if self.whole_is_verified:  # `compare` then judges the whole, and may accept what the default tolerance won't.
            run = options.run
            verify = run.verify and not (run.compare and run.tolerance is None)
            options = replace(options, run=replace(run, verify=verify, compare=None, self_check_inputs=None))
        with holding_warnings() as held:
            try:
                result = self._attempt(module, args, options)
            except InputError as error:
                if re.match(r"(additional|calibration)_inputs\[", str(error)):
                    raise UnsupportedError(f"its calls differ too much: {str(error).partition('. ')[2]}") from error
                raise
        if self.gains_from_parts(path, result):
            raise stranding_error(result)
        if not self.survey.runs[0].own_layers[path] and _selects_per_image(result, [*args, *kwargs.values()]):
            raise UnsupportedError(_PER_IMAGE)
        if getattr(result, "state", ()):  # The runs changed no value, but another input would.
            raise UnsupportedError("it keeps state, which its engine would not share with the Python code")
        if not result.engines:
            raise UnsupportedError(f"none of its ops can run in an engine: {result.kept_in_torch[0]}")
        # An option may affect other submodules only, the user didn't ask for these ranges, and fallbacks are listed.
        for message, category in held:
            if category not in (NoEffectWarning, ProfileClampedWarning, FallbackWarning):
                warn(f"In the submodule {path}: {message}", category)
        return result


def _selects_per_image(result: Result, arguments: Sequence[Any]) -> bool:
    """Whether a module is like a detector's RoI heads. Its submodules then have the same layers, and fit any call."""
    selects = any("depends on the values in a tensor" in node.reason for node in result.kept_in_torch)
    return selects and any(isinstance(argument, list) for argument in arguments)


def stranded_layers(result: Result) -> list[KeptNode]:
    """The linear layers and convolutions of submodules that fall back only because a size depends on data."""
    return [
        node
        for node in result.kept_in_torch
        if node.reason.startswith(DATA_DEPENDENT)
        and node.origin.module_path
        and re.search(r"linear|conv|lstm|gru|rnn", node.op)
    ]


def stranding_error(result: Result) -> UnsupportedError:
    origin = stranded_layers(result)[0].origin
    return UnsupportedError(
        f"a graph runs {origin.module_path} in PyTorch, because the size of its input depends on data{origin.cite()}"
    )


def kept_for(error: Exception, module: nn.Module, path: str) -> KeptNode:
    """Says that `module` stays in PyTorch because of `error`, at the line that the error cites."""
    cited = re.search(r"\n  at (.+?):(\d+)", str(error))
    origin = Origin(cited[1], int(cited[2]), path) if cited else definition_of(module, path)
    return KeptNode(path, type(module).__name__, origin, str(error).partition("\n")[0].removesuffix("."))


def definition_of(module: nn.Module, path: str) -> Origin:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return Origin(code.co_filename, code.co_firstlineno, path) if code else Origin(module_path=path)


def _as_traced(module: nn.Module, autocast: Autocast) -> nn.Module:
    """A copy that computes what `forward` does. The module's own hooks still run in Python, around the engine."""
    copy = private_copy(module)
    for hooks in (vars(copy)[table] for table in FORWARD_HOOK_ATTRIBUTES):
        for key in [key for key, hook in hooks.items() if not is_reparametrization(hook)]:
            del hooks[key]
    for device_type, dtype in autocast:
        vars(copy)["forward"] = torch.autocast(device_type, dtype)(copy.forward)
    return copy


def _as_inputs(module: nn.Module, calls: Iterable[Call]) -> list[Any]:
    """`calls` as `additional_inputs` takes them: tuples, or dicts by name if there are keyword arguments."""
    given = [call.rebuild() for call in calls]
    count = max((len(args) for args, kwargs in given if kwargs), default=0)
    names = Example(module, [None] * count).parameters.positional if count else ()
    return [{**dict(zip(names, args, strict=False)), **kwargs} if kwargs else args for args, kwargs in given]


def _fits(call: Call, specs: Sequence[InputTensorSpec]) -> bool:
    return all(within(shape, spec.range_in(0)) for shape, spec in zip(call.shapes, specs, strict=True))


def _is_empty(call: Call) -> bool:
    return bool(call.shapes) and all(0 in shape for shape in call.shapes)


def _without_empty(calls: list[Call]) -> list[Call]:
    return [call for call in calls if not _is_empty(call)] or calls
