"""Programs whose length is a parameter: many inputs, many assignments to slices, or many operands of `cat`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

BATCH, WIDTH = 4, 8

Program = Callable[[int], tuple[nn.Module, list]]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def on_inputs(function) -> Program:
    return lambda count: (Function(function), [torch.randn(BATCH, WIDTH) for _ in range(count)])


def on_sequence(function) -> Program:
    return lambda count: (Function(function), [torch.randn(BATCH, count, WIDTH)])


def separate(*tensors):
    return [x.tanh() for x in tensors]


def sharing_a_batch(*tensors):
    return [x + tensors[0] for x in tensors]


def in_a_dict(count):
    features = {f"feature{index}": torch.randn(BATCH, WIDTH) for index in range(count)}
    return Function(lambda given: {name: x.tanh() for name, x in given.items()}), [features]


def forward_steps(x: Tensor):
    out = torch.zeros_like(x)
    for t in range(x.shape[1]):
        out[:, t] = x[:, t].tanh()
    return out


def reverse_steps(x: Tensor):
    out = torch.zeros_like(x)
    for t in reversed(range(x.shape[1])):
        out[:, t] = x[:, t].tanh()
    return out


def leading_steps(x: Tensor):
    out = x.new_empty(x.shape[1], x.shape[0], WIDTH)
    for t in range(x.shape[1]):
        out[t] = x[:, t].tanh()
    return out


def partial_slices(x: Tensor):
    out = x.new_ones(x.shape[0], x.shape[1] * (WIDTH + 2))
    for t in range(x.shape[1]):
        out[..., t * (WIDTH + 2) : t * (WIDTH + 2) + WIDTH] = x[:, t].tanh()
    return out


def recurrence(x: Tensor):
    out = torch.zeros_like(x)
    for t in range(1, x.shape[1]):
        out[:, t] = (out[:, t - 1] + x[:, t]).tanh()
    return out


def overlap_add(x: Tensor):
    out = x.new_zeros(x.shape[0], (x.shape[1] + 1) * WIDTH // 2)
    for t in range(x.shape[1]):
        out[:, t * WIDTH // 2 : t * WIDTH // 2 + WIDTH] += x[:, t]
    return out


def two_indices(x: Tensor):
    out = x.new_zeros(x.shape[0], x.shape[1] // 10, 10, WIDTH)
    for t in range(x.shape[1]):
        out[:, t // 10, t % 10] = x[:, t].tanh()
    return out


def stacked(x: Tensor):
    return torch.stack([x[:, t].tanh() for t in range(x.shape[1])], 1)


def stacked_states(x: Tensor):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append((states[-1] + x[:, t]).tanh())
    return torch.stack(states, 1)


def scaled_copies(x: Tensor):
    first = x[:, 0]
    return torch.cat([first * (t + 2) for t in range(x.shape[1])], 1)


def growing(x: Tensor):
    out = x[:, 0]
    for t in range(1, x.shape[1]):
        out = torch.cat([out, x[:, t].tanh()], 1)
    return out


MANY_INPUTS: dict[str, Program] = {
    "Unrelated inputs": on_inputs(separate),
    "Inputs that the model adds to the first": on_inputs(sharing_a_batch),
    "A dict of inputs": in_a_dict,
}
STEPS: dict[str, Program] = {
    "`out[:, t] = f(x[:, t])`": on_sequence(forward_steps),
    "The same in reverse": on_sequence(reverse_steps),
    "`out[t] = ...`": on_sequence(leading_steps),
    "`out[..., a:b] = ...`, with gaps": on_sequence(partial_slices),
    "`out[:, t] = f(out[:, t - 1], x[:, t])`": on_sequence(recurrence),
    "`out[:, a:b] += ...`, overlapping": on_sequence(overlap_add),
    "`out[:, i, j] = ...`": on_sequence(two_indices),
}
OPERANDS: dict[str, Program] = {
    "`stack` of `f(x[:, t])`": on_sequence(stacked),
    "`stack` of a recurrence's states": on_sequence(stacked_states),
    "`cat` of multiples of one tensor": on_sequence(scaled_copies),
    "`cat` of inputs": on_inputs(lambda *tensors: torch.cat(tensors, 1)),
    "`out = cat([out, ...])`": on_sequence(growing),
}
