"""Lowers every model family at full size, and writes the docs' table: `python -m tests.models.table --help`."""

import argparse
import json
import multiprocessing
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from fx2trt import backend
from tests.models import hugging_face, vision, written_out  # noqa: F401 - importing them registers the cases
from tests.models.cases import CASES, check

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "| Model | Engines |"
HEAD = (
    f"{MARK} Largest error | Lowering time | Weights | Checked with varying |\n| --- | --- | --- | --- | --- | --- |\n"
)


def row(name, full):
    warnings.simplefilter("ignore")
    chosen, _, (engines, error, seconds) = check(name, full=full)
    weights = f"`{chosen.pretrained}`" if chosen.pretrained else "perturbed"
    return f"| {name} | {engines} | {error:.0e} | {seconds:.0f} s | {weights} | {chosen.varies} |\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression to find in the models' names")
    parser.add_argument("--small", action="store_true", help="take the tests' configurations")
    parser.add_argument("--json", type=Path, help="a file of rows to add to")
    parser.add_argument("--write", action="store_true", help="rewrite the table")
    options = parser.parse_args()

    torch.set_num_threads(1)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = (
        "1"  # Torch's thread pool does not survive a fork, and that loader uses it.
    )
    rows = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    failures = 0
    for name in filter(re.compile(options.pattern).search, CASES):
        # A process for each model gives its memory back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                rows[name] = pool.submit(row, name, not options.small).result()
                print(rows[name], end="", flush=True)
            except Exception as error:
                failures += 1
                print(f"FAILED {name}: {type(error).__name__}: {error}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows))
    if options.write:
        if failures or options.small or rows.keys() != CASES.keys():
            return "Nothing is written: that takes every model at full size, without a failure."
        versions = f"\nMeasured with torch {torch.__version__.partition('+')[0]} and {backend.describe()}.\n"
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + HEAD + "".join(rows[name] for name in CASES) + versions)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
