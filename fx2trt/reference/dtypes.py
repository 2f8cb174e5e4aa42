"""TensorRT's data types, by name, and the torch types that hold their values."""

import torch
from torch import Tensor

# Torch computes with no type narrower than 16 bits, so those are held in one that has all their values.
STORAGE = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.bfloat16,
    "FP4": torch.bfloat16,
    "E8M0": torch.bfloat16,
    "INT64": torch.int64,
    "INT32": torch.int32,
    "INT8": torch.int8,
    "INT4": torch.int8,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}
# What callers pass and get. Four-bit values stay unpacked.
EXTERNAL = STORAGE | {"FP8": torch.float8_e4m3fn, "E8M0": torch.float8_e8m0fnu}

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
QUANTIZED_RANGES = {
    "INT8": (-128, 127),
    "UINT8": (0, 255),
    "INT4": (-8, 7),
    "FP8": (-448, 448),
    "FP4": (-6, 6),
}


def widen(x: Tensor) -> Tensor:
    """`x` in the type in which layers compute."""
    return x.float() if x.is_floating_point() else x


def convert(x: Tensor, dtype: str) -> Tensor:
    """The values of `x` as TensorRT's `dtype` holds them."""
    if dtype == "INT4":
        return (x.to(torch.int8) << 4) >> 4
    if dtype in ("FP8", "FP4"):
        x = x.float().clamp(*QUANTIZED_RANGES[dtype])
    if dtype == "FP4":
        spacing = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
        x = (x / spacing).round() * spacing
    return x.to(EXTERNAL[dtype]).to(STORAGE[dtype])


def round_to_tf32(x: Tensor) -> Tensor:
    """Rounds float32 to the ten mantissa bits of TF32."""
    bits = x.contiguous().view(torch.int32)
    rounded = ((bits + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)
