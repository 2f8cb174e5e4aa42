"""Reads the options of the `torch.compile` backend: those of `lower_to_trt`, and a few of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fx2trt import backend
from fx2trt.backend.devices import parse_device
from fx2trt.core.options import require_positive_int
from fx2trt.engine.settings import CURRENT
from fx2trt.errors import warn_of_no_effect
from fx2trt.lowering.options import LoweringOptions

# Dynamo supplies the arguments and their shapes, and has inlined every module. Its graphs are never saved.
_NOT_FOR_DYNAMO = """
    additional_inputs calibration_inputs dynamic_batch explicit_batch_dimension input_specs kwarg_inputs
    leaf_module_list mutable_weights self_check_inputs torch_executed_modules input_names output_names
"""


@dataclass(frozen=True)
class CompileOptions:
    """The validated `options` of `torch.compile`."""

    lowering: LoweringOptions
    """The options with which each graph is lowered."""
    max_batch_size: int | None
    min_block_size: int
    pass_through_build_failures: bool

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "CompileOptions":
        """Raises InputError for an invalid option now, so that it is not mistaken for a failed build later."""
        given = dict(options)
        raises = bool(given.pop("pass_through_build_failures", False))
        for name in sorted(given.keys() & _NOT_FOR_DYNAMO.split()):
            warn_of_no_effect(**{name: given.pop(name) is not None})
        if (block_size := given.get("min_block_size")) is not None:
            require_positive_int("min_block_size", block_size)
        if given.get("compute_capabilities") is None and _can_target_current_gpu(given.get("device")):
            given["compute_capabilities"] = [CURRENT]  # These engines can't be saved, so they needn't be portable.
        lowering = LoweringOptions.from_keywords({"in_place_kv_cache": True, **given, "self_check_inputs": None})
        return cls(lowering.with_graph(max_batch_size=None), lowering.graph.max_batch_size, block_size or 1, raises)


def _can_target_current_gpu(device: Any) -> bool:
    """Whether TensorRT-RTX lists every GPU that a graph may be lowered for."""
    if not (backend.has(backend.Feature.COMPUTE_CAPABILITIES) and backend.has_gpu()):
        return False
    if device and parse_device(device).type == "cpu":
        return False
    return not any(backend.is_unlisted(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
