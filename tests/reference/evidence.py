"""Gathers the modes that the cases prove. `python -m tests.reference.evidence` rewrites their list."""

import functools

from tests.reference import conformance, documented_cases, parsed_cases
from tests.reference.modes import PROVEN_MODES

# From the weakest source to the strongest.
OWN_CASES = {"documented": documented_cases.CASES, "parsed": parsed_cases.CASES}

_HEADER = """\
# Each proven mode, after its strongest source. Written by `python -m tests.reference.evidence`.
#   conformance  an agreeing case of ONNX's suite
#   parsed       a case in parsed_cases.py
#   documented   a case in documented_cases.py
"""


@functools.cache
def run_own_case(source, name):
    return OWN_CASES[source][name]()


def gather_evidence():
    evidence = {
        mode: source for source, cases in OWN_CASES.items() for name in cases for mode in run_own_case(source, name)
    }
    for result in filter(None, conformance.results().values()):
        evidence.update(dict.fromkeys(result.modes, "conformance"))
    return evidence


if __name__ == "__main__":
    lines = [f"{source:12} {mode}\n" for mode, source in sorted(gather_evidence().items())]
    PROVEN_MODES.write_text(_HEADER + "".join(lines))
