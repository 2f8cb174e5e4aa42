"""How evaluation fails."""

from fx2trt.errors import Fx2TrtError


class EvaluationError(Fx2TrtError):
    """A layer can't be computed, or TensorRT leaves its result undefined."""


class Refusal(Exception):
    """Says why a layer has no result. Whoever knows the layer turns it into an `EvaluationError`."""


class DataDependent(Exception):
    """Shape inference reached a size that only the data can tell."""
