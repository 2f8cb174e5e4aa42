"""The classic import path of `fx2trt.tracer.acc_utils`."""

import sys

from fx2trt.tracer import acc_utils

sys.modules[__name__] = acc_utils
