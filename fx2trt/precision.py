"""The precisions that a model can be asked to run in."""

import enum

import torch
from torch import fx

from fx2trt.errors import InputError, UnsupportedError
from fx2trt.tracer.graphs import lowest_precision


class LowerPrecision(enum.Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"

    @classmethod
    def from_str(cls, label: str) -> "LowerPrecision | None":
        """The precision called `label`, or None if there is none."""
        return next((precision for precision in cls if precision.value == label.lower()), None)


_DTYPES = {
    LowerPrecision.FP32: torch.float32,
    LowerPrecision.FP16: torch.float16,
    LowerPrecision.BF16: torch.bfloat16,
}


def require_precision(graph: fx.Graph, asked: LowerPrecision | str | None) -> None:
    """Raises unless the graph computes in the precision asked for. None asks for the model's own."""
    if asked is None:
        return
    precision = LowerPrecision.from_str(asked) if isinstance(asked, str) else asked
    if not isinstance(precision, LowerPrecision):
        raise InputError(f"lower_precision is {asked!r}; it must be one of {[p.value for p in LowerPrecision]}.")
    if _DTYPES.get(precision) != lowest_precision(graph):
        raise UnsupportedError(
            f"lower_precision is {precision.value!r}, but the model computes in {lowest_precision(graph)}, and "
            "engines keep the model's own dtypes. Cast the model and its inputs first, as with model.half()."
        )
