"""Single steps of recurrent networks. Torch's own forms write to views, which costs a second trace."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import aten, decomposes

Bias = Tensor | None


@decomposes(aten.lstm_cell)
def lstm_cell(
    input: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Bias, b_hh: Bias
) -> tuple[Tensor, Tensor]:
    admit, keep, candidate, emit = (F.linear(input, w_ih, b_ih) + F.linear(hx[0], w_hh, b_hh)).chunk(4, 1)
    memory = keep.sigmoid() * hx[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


@decomposes(aten.gru_cell)
def gru_cell(input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias, b_hh: Bias) -> Tensor:
    inputs, hiddens = F.linear(input, w_ih, b_ih).chunk(3, 1), F.linear(hx, w_hh, b_hh).chunk(3, 1)
    reset, keep = (torch.sigmoid(inputs[gate] + hiddens[gate]) for gate in range(2))
    candidate = torch.tanh(inputs[2] + reset * hiddens[2])
    return candidate + keep * (hx - candidate)
