"""Keeps the module paths of earlier releases importable, since pickles and archives store them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

MODULES = {
    "batching": "splitting.implicit_batch",
    "build": "engine.trt_builder",
    "building": "engine.build",
    "cache": "engine.cache",
    "comparison": "core.tolerance",
    "container": "serialization.container",
    "converters.calling": "converters.invoke",
    "converters.loops": "converters.helpers.loops",
    "converters.ordering": "converters.helpers.sort",
    "converters.promotion": "converters.helpers.promotion",
    "converters.segments": "converters.helpers.segments",
    "converters.taps": "converters.helpers.gather_windows",
    "converters.windows": "converters.helpers.windows",
    "devices": "backend.devices",
    "divergence": "accuracy.divergence",
    "encoding": "serialization.encoding",
    "fingerprint": "engine.fingerprint",
    "interpreter": "classic.interpreter",
    "leaf_wrappers": "core.leaf_wrappers",
    "measuring": "cli.benchmarking",
    "measuring.builds": "cli.benchmarking.builds",
    "measuring.contenders": "cli.benchmarking.contenders",
    "measuring.latency": "cli.benchmarking.latency",
    "measuring.onnx_route": "cli.benchmarking.onnx_route",
    "network": "engine.network",
    "no_effect": "errors",
    "passes.batch_norm": "passes.fold_batch_norm",
    "passes.calibration": "passes.precision.calibration",
    "passes.causal": "passes.causal_mask",
    "passes.constants": "passes.constant_folding",
    "passes.doubles": "passes.legalize_float64",
    "passes.gelu": "passes.fuse_gelu",
    "passes.heads": "passes.fuse_qkv",
    "passes.layouts": "passes.merge_reshapes",
    "passes.masks": "passes.precision.masks",
    "passes.mixed_precision": "passes.precision.mixed",
    "passes.overflow": "passes.precision.overflow",
    "passes.quantization": "passes.precision.quantization",
    "passes.repeats": "passes.cse",
    "passes.rewriting": "passes.utils",
    "passes.roles": "passes.op_classes",
    "passes.running": "passes.eager",
    "passes.small_integers": "passes.legalize_small_ints",
    "plugins.choosing": "plugins.lowering.selection",
    "plugins.custom_ops": "plugins.lowering.custom_ops",
    "plugins.layers": "plugins.lowering.layers",
    "plugins.writing": "plugins.lowering.writing",
    "precision": "passes.precision.apply",
    "preparation": "lowering.pipeline",
    "progress": "engine.progress",
    "provenance": "runtime.build_info",
    "report.explaining": "report.analysis",
    "runtime.contexts": "runtime.context_factory",
    "runtime.lanes": "runtime.execution_context",
    "runtime.moving": "runtime.to_device",
    "runtime.replay": "runtime.cuda_graphs",
    "selection": "passes.node_selection",
    "shapes": "lowering.input_specs",
    "signature": "core.signature",
    "specs": "core.specs",
    "splitting.aten": "splitting.to_aten",
    "splitting.borders": "splitting.subgraphs",
    "splitting.bounds": "splitting.shape_ranges",
    "splitting.parts": "splitting.partitioning",
    "splitting.reasons": "splitting.fallback_reasons",
    "splitting.steps": "splitting.to_program",
    "stepping": "accuracy.node_compare",
    "structure": "core.structure",
    "timings": "engine.timing_cache",
    "torch_compile.fingerprints": "core.digests",
    "torch_compile.weight_digest": "core.digests",
    "torch_compile.tail": "torch_compile.epilogue",
    "torch_compile.torch_internals": "torch_compile.torch_compat",
    "torch_internals": "core.torch_compat",
    "tracer.acc_module": "tracer.ir.module",
    "tracer.capture": "tracer.export.capture",
    "tracer.control_flow": "tracer.ir.control_flow",
    "tracer.data_flow": "tracer.ir.data_flow",
    "tracer.example": "tracer.eager.example",
    "tracer.graphs": "tracer.ir.graph_utils",
    "tracer.guards": "tracer.ir.guards",
    "tracer.interception": "tracer.export.interception",
    "tracer.layouts": "tracer.torch_compat.layout_guards",
    "tracer.leaf_shapes": "tracer.eager.leaf_shapes",
    "tracer.leaves": "tracer.eager.leaf_modules",
    "tracer.normalizer": "tracer.normalize.replay",
    "tracer.origin": "tracer.ir.origin",
    "tracer.probing": "tracer.size_probing",
    "tracer.products": "tracer.eager.matmul_reuse",
    "tracer.recorder": "tracer.normalize.recorder",
    "tracer.recurrence": "tracer.export.recurrent_layers",
    "tracer.redirection": "tracer.export.redirection",
    "tracer.shape_rules": "tracer.torch_compat.fast_shape_rules",
    "tracer.sizes": "tracer.ir.size_nodes",
    "tracer.staircases": "tracer.export.size_simplifier",
    "tracer.substitutes": "tracer.export.substitutes",
    "tracer.torch_internals": "tracer.torch_compat.api",
    "tracer.tracing": "tracer.trace",
    "trt_log": "backend.log",
    "verification": "accuracy.verifier",
}
"""The new path of each moved module. All paths here are relative to `fx2trt`."""

NAMES = {
    "batching": {"with_implicit_batch": "core.specs"},
    "build": {"BuildSettings": "engine.settings"},
    "container": {"write_atomically": "serialization.files"},
    "network": {"refusals": "converters.support", "refuse": "converters.support"},
    "precision": {
        "KeptNode": "core.precision",
        "LowerPrecision": "core.precision",
        "parse_precision": "core.precision",
    },
    "tracer.origin": {"Origin": "core.origin"},
    "tracer.substitutes": {"Hide": "tracer.registry", "SUBSTITUTES": "tracer.registry"},
}
"""For each of those modules that was split, the names that went somewhere else."""


def current_module(module: str, qualname: str = "") -> str:
    """The module that now defines what an earlier release had in `module` as `qualname`."""
    package, _, path = module.partition(".")
    if package != "fx2trt" or path not in MODULES:
        return module
    return f"fx2trt.{NAMES.get(path, {}).get(qualname.partition('.')[0], MODULES[path])}"


class MovedModuleImporter:
    """An import hook that resolves the old module paths."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return None if current_module(name) == name else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        is_split = old.removeprefix("fx2trt.") in NAMES
        sys.modules[old] = _forward_lazily(module) if is_split else importlib.import_module(current_module(old))
        if old == "fx2trt.precision":
            # A pickled KeptNode names this path next. Importing it the usual way would load its parent, the tracer.
            origin = "fx2trt.tracer.origin"
            sys.modules.setdefault(origin, _forward_lazily(module_from_spec(ModuleSpec(origin, None))))


def _forward_lazily(module: ModuleType) -> ModuleType:
    """Imports each part of a split module on first use, so that unpickling plain data doesn't load the compiler."""

    def look_up(name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every loaded module for `__file__`.
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(current_module(module.__name__, name)), name)

    vars(module)["__getattr__"] = look_up
    return module


def install() -> None:
    """Puts the hook first, or the submodules of a moved package would be loaded a second time under their old paths."""
    sys.meta_path.insert(0, MovedModuleImporter())
