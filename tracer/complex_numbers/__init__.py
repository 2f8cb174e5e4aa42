"""Rewrites complex tensors as pairs of real ones. Importing this package registers the rules.

A rule takes its operands apart with `real` and `imag`, computes with those, and returns
`torch.complex` of the results. These three ops become nodes, and `cancel_parts` removes each pair
that undoes itself. So they remain only around an op that has no rule, and the graph still runs.
"""

from fx2trt.tracer.complex_numbers import elementary, fourier, linear, others, spectrograms  # noqa: F401
