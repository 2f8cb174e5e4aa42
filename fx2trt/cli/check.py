"""`fx2trt check`: the quick self-test, an archive's self-check, or with `--full` a report on larger models."""

import argparse
import importlib
import math
import time
from pathlib import Path

from fx2trt.errors import InputError

_DEFAULT_REPORT = Path("fx2trt-report.json")
_DEFAULT_TIME_LIMIT = 480.0


def run(options: argparse.Namespace) -> int:
    """Runs the check, and returns 1 if it fails. A missing GPU is not a failure, since engines build without one."""
    trusts = options.allow_ops or options.modules or options.allow_host_code
    if options.archive is None and (options.device is not None or trusts):
        raise InputError("--device, --allow-ops, --allow-host-code and --import need a FILE.")
    if options.full:
        time_limit = _DEFAULT_TIME_LIMIT if options.time_limit is None else options.time_limit
        if not 0 < time_limit < math.inf:
            raise InputError("--time-limit takes a positive number of seconds.")
        deadline = time.monotonic() + time_limit  # Importing torch counts toward the limit.
        from fx2trt.cli.full_check.report import run_full_check

        return run_full_check(options.output or _DEFAULT_REPORT, deadline)
    if options.output is not None or options.time_limit is not None:
        raise InputError("--output and --time-limit need --full.")
    return _quick_check() if options.archive is None else _check_archive(options)


def _check_archive(options: argparse.Namespace) -> int:
    from fx2trt.runtime.archive import run_self_check

    for module in options.modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # The user's module may raise anything.
            raise InputError(f"{module} can't be imported. {type(error).__name__}: {error}") from error
    trust = {"allow_ops": options.allow_ops, "allow_host_code": options.allow_host_code}
    print(run_self_check(options.archive, options.device, **trust))
    return 0


def _quick_check() -> int:
    from fx2trt.cli.environment import read_environment

    found = read_environment()
    cuda = f"for CUDA {found.torch_cuda}" if found.torch_cuda else "without CUDA"
    _row("fx2trt", found.fx2trt)
    _row("Python", f"{found.python} on {found.system}")
    _row("torch", f"{found.torch}, {cuda}")
    _row("Driver", found.driver or "none found")
    for index, gpu in enumerate(found.gpus):
        _row(f"GPU {index}", f"{gpu.name}, compute capability {gpu.compute_capability}, {gpu.memory_gib:.0f} GiB")
    if not found.gpus:
        _row("GPU", "none usable")
    if found.tensorrt:
        _row("TensorRT", found.tensorrt)
        _row("Features", ", ".join(found.features))
    if found.problem:
        print(f"\nProblem: {found.problem}")
    elif not found.gpus:
        print("\nWithout an NVIDIA GPU and driver, engines are built but not run. Calls go to the reference evaluator.")
    if not found.can_build:
        return 1

    from fx2trt.cli.self_test import self_test

    print()
    passed = self_test("cuda" if found.gpus and not found.problem else None)
    return 0 if passed and not found.problem else 1


def _row(label: str, text: str) -> None:
    print(f"{label:10}{text}")
