"""Declares each option of lowering once: its default, its valid values and its command-line flag.

To add an option, add a field here, and a parameter with its description to `lower_to_trt`. Every other entry point
reads these classes. This module imports neither torch nor TensorRT, so that `fx2trt --help` needs neither.
"""

# ruff: noqa: RUF009 (`_option` returns a dataclasses.Field)

import argparse
import dataclasses
import os
import pkgutil
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fx2trt.errors import InputError

if TYPE_CHECKING:
    import torch

    from fx2trt.core.precision import LowerPrecision
    from fx2trt.core.specs import InputTensorSpec

Rule = tuple[Callable[[Any], bool], str]
"""A test of a value other than None, and what the value must be if it fails."""


def require_positive_int(name: str, value: object) -> None:
    if not (type(value) is int and value >= 1):
        raise InputError(f"{name} is {reprlib.repr(value)}; it must be an int of at least 1.")


def _between(least: int, most: int, expected: str) -> Rule:
    return lambda value: type(value) is int and least <= value <= most, expected


def _is_directory(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and path != "" and not os.path.isfile(os.path.expanduser(path))


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _is_tensor_name(name: Any) -> bool:
    """TensorRT takes a name as a C string of UTF-8, in at most 4,096 bytes."""
    is_text = isinstance(name, str) and re.fullmatch("[^\0\ud800-\udfff]+", name) is not None
    return is_text and len(name.encode()) < 4096


def _module_class(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{name!r} is not the full name of a class") from error


def _require_selection(option: str, entries: Any) -> None:
    if not isinstance(entries, list | tuple | set | frozenset):
        raise InputError(f"{option} must be a list of modules, ops or names, not a {type(entries).__name__}.")
    for entry in entries:
        if not (isinstance(entry, str) or callable(entry)):
            raise InputError(
                f"{option} contains {entry!r}; it takes modules, module classes, module paths, ops and node names."
            )


def _require_weights(entries: Any) -> None:
    entries = () if isinstance(entries, bool | None) else entries
    if not (
        isinstance(entries, list | tuple | set | frozenset) and all(type(x) is str or callable(x) for x in entries)
    ):
        raise InputError(
            f"mutable_weights is {reprlib.repr(entries)}; it must be True, or a list of modules, module classes, "
            "paths and patterns."
        )


class _NamesOrAll(argparse.Action):
    """A flag that takes names, and means True without any."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option: object = None) -> None:
        earlier = getattr(namespace, self.dest, [])
        setattr(namespace, self.dest, earlier is True or not values or [*earlier, *values])


def require_plugin_names(names: Any) -> None:
    if isinstance(names, str) or not isinstance(names, Collection):
        raise InputError(f"plugins is {names!r}; it must be a list of names, such as {list(_PLUGINS)}.")
    for name in names:
        if not (isinstance(name, str) and name in _PLUGINS):
            raise InputError(
                f"plugins contains {name!r}, but supports only {' and '.join(map(repr, _PLUGINS))}. "
                "For a custom op, call fx2trt.plugins.register_plugin."
            )


_BYTES = _between(0, 2**63, "a number of bytes")
_WEIGHT_PRECISIONS = ("int4", "int8", "fp8")
_NAMES: Rule = (
    lambda names: isinstance(names, list | tuple) and all(map(_is_tensor_name, names)),
    "a list of strings, each of 1 to 4,095 bytes of UTF-8 and without a null character",
)
_PLUGINS = ("layer_norm", "gelu")
_LIST: dict[str, Any] = {"action": "extend", "nargs": "+"}


def _option(default: Any, help: str = "", rule: Rule | None = None, *, compare: bool = True, **flag: Any) -> Any:
    """A field. With `help` it is also a command-line flag, for which `flag` has further arguments of argparse."""
    return dataclasses.field(default=default, compare=compare, metadata={"help": help, "rule": rule, "flag": flag})


class _Validated:
    """Checks each field against its rule. Values that depend on the model are checked when they are used."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool):
                object.__setattr__(self, field.name, bool(value))
            elif rule := field.metadata.get("rule"):
                self.require(field.name, value is None or rule[0](value), rule[1])

    def require(self, name: str, is_valid: bool, expected: str) -> None:
        """Raises InputError if the option `name` is set and is not valid."""
        if getattr(self, name) is not None and not is_valid:
            raise InputError(f"{name} is {reprlib.repr(getattr(self, name))}; it must be {expected}.")

    def changed(self: Any) -> list[str]:
        """The names of the options that differ from their defaults."""
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return [
            field.name for field, value in values if type(value) is not type(field.default) or value != field.default
        ]


@dataclass(frozen=True)
class GraphOptions(_Validated):
    """The options that decide the graph: its shapes, its precision, and what falls back to PyTorch."""

    kwarg_inputs: Mapping[str, Any] | None = _option(None)
    additional_inputs: Sequence[Any] | None = _option(None)
    input_specs: "Sequence[InputTensorSpec] | None" = _option(None)
    calibration_inputs: Iterable[Any] | None = _option(None)
    max_batch_size: int | None = _option(None, "let dimension 0 of static inputs range from 1 to N", type=int)
    explicit_batch_dimension: bool = _option(True, "use implicit batch mode")
    dynamic_batch: bool = _option(True, "keep the batch static in spite of --max-batch-size")
    trace_all_sizes: bool = _option(True, "add no engines for requested sizes at which the model takes another branch")
    lower_precision: "LowerPrecision | str | None" = _option(
        None,
        "default: the model's dtypes",
        names=["--precision"],
        choices=["fp32", "fp16", "bf16", "int8", "fp8", "nvfp4"],
    )
    weight_precision: str | None = _option(
        None,
        "quantize only the weights of linear layers and embeddings",
        (lambda name: isinstance(name, str) and name.lower() in _WEIGHT_PRECISIONS, "'int4', 'int8' or 'fp8'"),
        choices=_WEIGHT_PRECISIONS,
    )
    keep_fp32: Collection[Any] = _option((), "module paths, patterns, ops or nodes", metavar="NAME", **_LIST)
    overflow_guard: bool = _option(True, "don't keep in float32 what would overflow in float16")
    truncate_double: bool = _option(False, "compute in float32 what the model computes in float64")
    keep_in_torch: Collection[Any] = _option((), "module paths, patterns, ops or nodes", metavar="NAME", **_LIST)
    leaf_module_list: Collection[type] | None = _option(
        None, "module classes that run in PyTorch without being traced", type=_module_class, metavar="CLASS", **_LIST
    )
    min_acc_module_size: int | None = _option(
        None, "the fewest ops in an engine of a split model", _between(0, 2**63, "a number of ops"), type=int
    )
    plugins: Collection[str] = _option((), "use plugins for these layers", choices=_PLUGINS, **_LIST)
    mutable_weights: bool | Collection[Any] = _option(
        (), "let update_weights replace these: paths or patterns, or all", action=_NamesOrAll, nargs="*", metavar="NAME"
    )
    input_names: Sequence[str] | None = _option(None, "name the input tensors", _NAMES, metavar="NAME", **_LIST)
    output_names: Sequence[str] | None = _option(None, "name the output tensors", _NAMES, metavar="NAME", **_LIST)
    max_data_dependent_size: int | None = _option(
        None,
        "the most rows that a mask, NMS or repeat_interleave may pass to an engine",
        _between(1, 2**31 - 1, "a size from 1 to 2**31 - 1"),
        type=int,
    )
    in_place_kv_cache: bool | None = _option(
        None,
        "update a KV cache in place, and check its capacity; default: only with TensorRT-RTX",
        (lambda value: isinstance(value, bool), "True, False or None"),
        action=argparse.BooleanOptionalAction,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_selection("keep_fp32", () if self.keep_fp32 is None else self.keep_fp32)
        _require_selection("keep_in_torch", self.keep_in_torch)
        require_plugin_names(self.plugins)
        _require_weights(self.mutable_weights)
        if self.weight_precision is not None:
            object.__setattr__(self, "weight_precision", self.weight_precision.lower())
            if self.quantizes_activations:
                raise InputError(
                    f"lower_precision={self._precision!r} quantizes the weights already, so it can't be combined with "
                    "weight_precision. To quantize only the weights, use lower_precision='fp16' or 'bf16'."
                )
        if self.mutable_weights and self.calibration_inputs is not None and self._precision in ("int8", "fp8"):
            raise InputError(
                "mutable_weights can't be combined with INT8 or FP8 calibration, since the scales of the activations "
                "would not fit other weights. Use fp16 or bf16, or lower a model that is already quantized."
            )
        if self.batch_limit is not None:
            require_positive_int("max_batch_size", self.batch_limit)

    @property
    def _precision(self) -> str:
        return str(getattr(self.lower_precision, "value", self.lower_precision)).lower()

    @property
    def quantizes_activations(self) -> bool:
        return self._precision in ("int8", "fp8", "nvfp4")

    @property
    def names_tensors(self) -> bool:
        return self.input_names is not None or self.output_names is not None

    @property
    def batch_limit(self) -> int | None:
        """`max_batch_size`, unless `dynamic_batch=False` overrides it."""
        return self.max_batch_size if self.dynamic_batch or not self.explicit_batch_dimension else None


@dataclass(frozen=True)
class BuilderOptions(_Validated):
    """The options of TensorRT's builder. Those with `compare=False` are no part of the engine cache's key."""

    max_workspace_size: int | None = _option(
        None, "the most scratch memory for a layer", _BYTES, type=int, metavar="BYTES"
    )
    tf32: bool = _option(True, "don't round the operands of float32 matmuls and convolutions to TF32")
    optimization_level: int | None = _option(
        None, "0 builds fastest, and 5 searches longest for kernels", _between(0, 5, "0 to 5"), type=int
    )
    compute_capabilities: Sequence[str] | None = _option(
        None, "the GPUs that TensorRT-RTX builds for, or current", metavar="X.Y", **_LIST
    )
    sparse_weights: bool = _option(False, "allow kernels for 2:4 sparse weights")
    tactic_sources: int | None = _option(
        None, "a bit mask of trt.TacticSource", _between(0, 2**31, "a bit mask of trt.TacticSource"), type=int
    )
    profiling_verbosity: Any = _option(
        None, "how much the plan tells a profiler", choices=["none", "layer_names_only", "detailed"]
    )
    hardware_compatible: bool = _option(False, "build for every GPU of compute capability 8.0 or newer")
    version_compatible: bool = _option(False, "build a plan that later releases of TensorRT can load")
    weight_streaming: bool = _option(False, "let weights stay in host memory, within a budget at load time")
    require_user_allocation: bool = _option(False, "guarantee that a CUDA graph can capture TensorRT-RTX's engine")
    timing_cache_prefix: str = _option(
        "",
        "read and update the timing cache PREFIX_timings.bin",
        (lambda path: isinstance(path, str | os.PathLike), "a path"),
        compare=False,
        metavar="PREFIX",
    )
    save_timing_cache: bool = _option(False, "update the timing cache; --timing-cache-prefix implies it", compare=False)
    cache_dir: str | os.PathLike[str] | None = _option(
        None, "reuse the engines of earlier runs", (_is_directory, "a directory"), compare=False, metavar="DIRECTORY"
    )
    cache_size_limit: int | None = _option(
        None, "the most that --cache-dir may hold", _BYTES, compare=False, type=int, metavar="BYTES"
    )
    build_timeout: float | None = _option(
        None,
        "fail if the build of an engine takes longer",
        (_is_positive, "a positive number of seconds"),
        compare=False,
        type=float,
        metavar="SECONDS",
    )
    build_in_process: bool = _option(False, "run the builder in this process instead of a worker", compare=False)


@dataclass(frozen=True)
class RunOptions(_Validated):
    """The options that decide where the result runs and how it is checked."""

    device: "torch.device | str | None" = _option(None, "a GPU, or cpu for the reference evaluator")
    require_full_compilation: bool = _option(False, "fail if anything would fall back to PyTorch")
    verify: bool = _option(True, "don't compare with eager PyTorch")
    tolerance: float | None = _option(
        None, "the error that verification allows", (_is_positive, "a positive number"), type=float
    )
    compare: Callable[[Any, Any], Any] | None = _option(None, rule=(callable, "a function of two results"))
    self_check_inputs: str | None = _option(
        "generated",
        "the inputs of the archive's self-check; example stores your data",
        (lambda choice: choice in ("generated", "example"), "'generated', 'example' or None"),
        choices=["generated", "example"],
    )
    cuda_graph_batch_size: int = _option(
        -1, "replay calls of this batch size as CUDA graphs", _between(-1, 2**63, "a batch size, or -1"), type=int
    )
    verbose_log: bool = _option(False, "print TensorRT's log", names=["-v", "--verbose"])


GROUPS = (GraphOptions, BuilderOptions, RunOptions)
FIELDS = {field.name: field for group in GROUPS for field in dataclasses.fields(group)}
"""Every option, by name."""
