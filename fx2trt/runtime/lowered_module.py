"""What lowering returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fx2trt.runtime.trt_module import TRTModule
from fx2trt.signature import Signature
from fx2trt.specs import ShapeRange


class LoweredModule(nn.Module):
    """An engine behind the arguments and results of the model that it was made from."""

    def __init__(self, engine: TRTModule, signature: Signature, state: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.engine = engine
        self.signature = signature
        self.verified_error: float | None = None
        """The largest error that verification found, relative to an output's scale."""
        self.kept_in_fp32: list[Any] = []
        """The nodes that `lower_precision` passed over, each with its `node` name, `op`, `origin` and `reason`."""
        for index, tensor in enumerate(state):
            self.register_buffer(f"state{index}", tensor.to(engine.device))
        self.eval()

    def summary(self) -> str:
        """The engine's inputs and outputs, and how well it was seen to agree with eager."""
        engine, lines = self.engine, []
        for index, (name, dtype) in enumerate(zip(engine.input_names, engine.input_dtypes, strict=True)):
            shapes = " or ".join(_shown(profile[index]) for profile in engine.profiles)
            lines.append(f"  in   {name}: {str(dtype).removeprefix('torch.')} {shapes}")
        outputs = zip(engine.output_names, engine.output_dtypes, engine.output_shapes, strict=True)
        for (name, dtype, shape), path in zip(outputs, self.signature.output_paths, strict=True):
            lines.append(f"  out  {name}: {str(dtype).removeprefix('torch.')} {list(shape)}, {path}")
        if self.signature.complex_inputs or self.signature.complex_outputs:
            lines.append("The engine holds complex tensors as real ones, with a last axis for the two parts.")
        if self.kept_in_fp32:
            lines.append(f"{len(self.kept_in_fp32)} node(s) stay in float32; kept_in_fp32 says why.")
        place = "in the reference evaluator, not on a GPU" if engine.device.type == "cpu" else f"on {engine.device}"
        if self.verified_error is None:
            return "\n".join([*lines, "Not verified."])
        return "\n".join([*lines, f"Verified {place}: within {self.verified_error:.1e} of eager, relative to scale."])

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The flat outputs for the tensors of the arguments. Nothing is written to."""
        # A model that took CPU tensors still does, and then answers on the CPU.
        moves = self.engine.device.type == "cuda" and all(tensor.is_cpu for tensor in tensors)
        if moves:
            tensors = [tensor.to(self.engine.device) for tensor in tensors]
        outputs = self.signature.call(self.engine, [*tensors, *self.buffers()])
        return [output.cpu() if moves else output for output in outputs]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self.signature.parameters.flatten(args, kwargs)
        return self.signature.finish([*tensors, *self.buffers()], self.run_flat(tensors))


def _shown(bounds: ShapeRange) -> str:
    sizes = (f"{least}" if least == most else f"{least}..{most}" for least, _, most in zip(*bounds, strict=True))
    return f"[{', '.join(sizes)}]"
