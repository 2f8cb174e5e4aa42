"""Measures how lowering grows with ten times the inputs, the writes to slices or the operands of `cat`. Needs Linux."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.models import Subject
from benchmarks.trials import Figures, trial
from fx2trt import lower_to_trt
from tests.lowering.long_programs import MANY_INPUTS, OPERANDS, STEPS

PROGRAMS = {**MANY_INPUTS, **STEPS, **OPERANDS}
MAX_BATCH = 8
CASES = [
    ("Unrelated inputs", 50, True),
    ("Inputs that the model adds to the first", 50, True),
    ("`out[:, t] = f(x[:, t])`", 20, True),
    ("`out[:, t] = f(x[:, t])`", 50, False),
    ("`out[:, t] = f(out[:, t - 1], x[:, t])`", 20, False),
    ("`stack` of `f(x[:, t])`", 50, False),
    ("`cat` of inputs", 50, True),
]
"""A program, its shorter length, and whether its batch is dynamic."""


def with_defaults(subject: Subject, is_dynamic: bool) -> Any:
    return lower_to_trt(subject.model, subject.inputs, max_batch_size=MAX_BATCH if is_dynamic else None, device="cpu")


def growth(pairs: Sequence[Sequence[Figures]], measure: Callable[[Figures], float], unit: str) -> str:
    short, long = (statistics.median(map(measure, side)) for side in zip(*pairs, strict=True))
    ratios = [measure(after) / measure(before) for before, after in pairs]
    spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" if unit == "s" else ""
    return f"{short:.2f} to {long:.2f} {unit}, {statistics.median(ratios):.1f}x{spread}"


def row(name: str, count: int, is_dynamic: bool, trials: int) -> str:
    subjects = [Subject(*PROGRAMS[name](length)) for length in (count, 10 * count)]
    pairs = [[trial(with_defaults, subject, is_dynamic=is_dynamic) for subject in subjects] for _ in range(trials)]
    if problems := [figures["problem"] for pair in pairs for figures in pair if "problem" in figures]:
        raise SystemExit(f"{name}: {problems[0]}")
    cells = [
        name,
        f"{count} to {10 * count}, {'dynamic' if is_dynamic else 'static'}",
        growth(pairs, lambda figures: figures["seconds"] - figures["builder_seconds"], "s"),
        growth(pairs, lambda figures: figures["seconds"], "s"),
        growth(pairs, lambda figures: figures["plan_bytes"] / 1e6, "MB"),
    ]
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=list(PROGRAMS), help="measure these instead of the table's")
    parser.add_argument("--count", type=int, default=20, help="the shorter length of --programs")
    parser.add_argument("--static", action="store_true", help="give --programs a static batch")
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # Torch's thread pool does not survive a fork.
    with_defaults(Subject(*PROGRAMS[CASES[2][0]](2)), is_dynamic=True)
    print("| Program | Length, batch | Time in fx2trt | With the builder | Plan |\n" + "| --- " * 5 + "|")
    for case in [(name, options.count, not options.static) for name in options.programs or ()] or CASES:
        print(row(*case, options.trials), flush=True)


if __name__ == "__main__":
    main()
