"""What lowering returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fx2trt.runtime.trt_module import TRTModule
from fx2trt.signature import Signature


class LoweredModule(nn.Module):
    """An engine behind the arguments and results of the model that it was made from."""

    def __init__(self, engine: TRTModule, signature: Signature, state: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.engine = engine
        self.signature = signature
        for index, tensor in enumerate(state):
            self.register_buffer(f"state{index}", tensor.to(engine.device))
        self.eval()

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The flat outputs for the tensors of the arguments. Nothing is written to."""
        # A model that took CPU tensors still does, and then answers on the CPU.
        moves = self.engine.device.type == "cuda" and all(tensor.is_cpu for tensor in tensors)
        if moves:
            tensors = [tensor.to(self.engine.device) for tensor in tensors]
        outputs = self.engine(*tensors, *self.buffers())
        return [output.cpu() if moves else output for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self.signature.parameters.flatten(args, kwargs)
        return self.signature.finish([*tensors, *self.buffers()], self.run_flat(tensors))
