"""Error metrics and default tolerances for comparing an engine's outputs with PyTorch's."""

import math

import torch

TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The error that verification allows, relative to an output's scale, by the model's lowest precision."""
TF32_TOLERANCE = 2e-2
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
QUANTIZED_TOLERANCES = {torch.int8: 0.5, torch.float8_e4m3fn: 0.6, INT4: 0.6, torch.float4_e2m1fn_x2: 0.6}
"""The tolerance for a quantized model, by quantized dtype. It is loose, so each node is also checked separately."""
_MASK_FROM = 1e4
_CHUNK = 1 << 17
"""The elements that are compared at a time, so that their float64 copies stay in the CPU's cache."""


def scale_of(expected: torch.Tensor) -> float:
    """Returns the largest finite magnitude in `expected`, ignoring a mask value such as -1e9."""
    expected = expected.float() if expected.itemsize == 1 else expected  # Torch has few ops for FP8.
    if expected.is_floating_point() and expected.numel():
        low, high = (abs(float(end)) for end in expected.detach().aminmax())
        if low < _MASK_FROM and high < _MASK_FROM:  # Neither is NaN or infinite, so no copy is needed.
            return max(low, high)
    magnitudes = expected.abs().nan_to_num(0.0, 0.0).flatten()
    largest = float(magnitudes.max()) if magnitudes.numel() else 0.0
    if largest < _MASK_FROM:
        return largest
    runner_up = float(magnitudes.masked_fill(magnitudes > largest / 2, 0).max())
    return runner_up if 0 < runner_up < largest / 1e3 else largest


def relative_error(actual: torch.Tensor, expected: torch.Tensor, scale: float | None = None) -> float:
    """Returns the largest elementwise error, relative to `scale` or to the expected value, whichever is larger.

    Integers, booleans, NaN and infinities must match exactly, or the error is infinite.
    """
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual, expected) else math.inf
    if expected.numel() > _CHUNK and actual.shape == expected.shape:
        scale = magnitude_of(expected) if scale is None else scale
        chunks = zip(actual.flatten().split(_CHUNK), expected.flatten().split(_CHUNK), strict=True)
        return max(relative_error(chunk, reference, scale) for chunk, reference in chunks)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    scale = scale_of(expected) if scale is None else scale
    errors = (actual - expected).abs().div_(expected.abs().clamp_(min=scale))
    if errors.numel() and math.isfinite(largest := float(errors.max())):
        return largest
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    return float(errors[differs].nan_to_num(math.inf, math.inf).max()) if differs.any() else 0.0


def rms_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the root mean square of the error relative to that of `expected`, without its mask values."""
    actual, expected = actual.cpu().float(), expected.cpu().float()
    is_ordinary = expected.abs() <= scale_of(expected)
    error, size = ((x * is_ordinary).nan_to_num(0.0).norm() for x in (actual - expected, expected))
    return float(error / size) if error else 0.0


def layout_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Describes a mismatch in shape or dtype between two tensors, or returns None."""
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)} instead of {tuple(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"is {actual.dtype} instead of {expected.dtype}"
    return None


def device_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Describes a mismatch in device type, or returns None. The GPU index is ignored, as the engine's may differ."""
    return None if actual.device.type == expected.device.type else f"is on {actual.device} instead of {expected.device}"


def magnitude_of(tensor: torch.Tensor) -> float:
    """Returns the scale of a floating-point or complex tensor, and 0 for an integer or boolean one."""
    if tensor.is_floating_point():
        return scale_of(tensor.float() if tensor.itemsize == 1 else tensor)
    return scale_of(tensor) if tensor.is_complex() else 0.0
