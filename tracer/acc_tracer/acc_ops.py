"""The classic import path of `fx2trt.tracer.acc_ops`."""

import sys

from fx2trt.tracer import acc_ops

sys.modules[__name__] = acc_ops
