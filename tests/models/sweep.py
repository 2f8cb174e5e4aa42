"""Lowers every text architecture of transformers, shrunk by one rule: `python -m tests.models.sweep --help`."""

import argparse
import collections
import gc
import json
import logging
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers

from fx2trt import backend
from fx2trt.engine import worker
from tests.models.architectures import CORRECT, CRASHED, FAULTS, NOT_RUN, TIMED_OUT, check
from tests.models.shrinking import ARCHITECTURES

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
SECTION = re.compile(r"(?<=<!-- make transformers -->\n).*(?=<!-- end -->)", re.DOTALL)
MOST_BYTES = 6 << 30
SLOWEST_SHOWN = 10
STALLED = 30
"""A process that uses no CPU is stopped after this multiple of its CPU time limit."""


def _start(name, options):
    """Forks a process that checks `name`. Returns its id, and the file that gets its outcome."""
    file = tempfile.TemporaryFile("w+")  # noqa: SIM115 - `sweep` closes it
    if process := os.fork():
        return process, file
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (options.seconds, options.seconds + 5))
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        signal.alarm(options.seconds * STALLED)
        try:
            outcome = check(name, builds=not options.trace_only)
        except Exception:
            outcome = CRASHED, traceback.format_exc(limit=-4)
        worker.stop_idle()  # Its CPU time then counts as this process's.
        json.dump(outcome, file)
        file.flush()
    finally:
        os._exit(0)


def sweep(names, options):
    """Yields the record of each architecture as it finishes."""
    waiting, running = list(names), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            process, file = _start(waiting[0], options)
            running[process] = waiting.pop(0), file
        process, status, usage = os.wait4(-1, 0)
        if process not in running:  # A builder's worker process of this one.
            continue
        name, file = running.pop(process)
        code = os.waitstatus_to_exitcode(status)
        with file:
            file.seek(0)
            text = file.read()
        if text:
            outcome, reason = json.loads(text)
        elif -code in (signal.SIGXCPU, signal.SIGALRM):
            outcome, reason = TIMED_OUT, f"It took more than {options.seconds} CPU seconds."
        else:
            outcome, reason = CRASHED, f"The process ended with status {code}."
        seconds = round(usage.ru_utime + usage.ru_stime, 1)
        yield {"name": name, "outcome": outcome, "reason": reason, "seconds": seconds, "built": not options.trace_only}


def summary(records):
    """The tables of the docs: the share of each outcome, and each architecture that is not one engine."""
    counts = collections.Counter(record["outcome"] for record in records)
    total = len(records) - counts[NOT_RUN]
    lines = ["| Outcome | Architectures | Share |", "| --- | --- | --- |"]
    lines += [
        f"| {each.capitalize()} | {counts[each]} | {counts[each] / (total or 1):.1%} |" for each in CORRECT + FAULTS
    ]
    lines += ["", f"That is {total} of {len(records)} architectures. The other {counts[NOT_RUN]} fail in eager."]
    exceptions = collections.defaultdict(list)
    for outcome in (*CORRECT[1:], *FAULTS, NOT_RUN):
        for record in records:
            if record["outcome"] == outcome:
                exceptions[outcome, _first_sentence(record["reason"])].append(f"`{record['name']}`")
    lines += ["", "| Architecture | Outcome | Reason |", "| --- | --- | --- |"]
    lines += [f"| {', '.join(names)} | {each.capitalize()} | {why} |" for (each, why), names in exceptions.items()]
    return "\n".join(lines)


def slowest(records):
    """A table of the architectures that took the most CPU time, the builder's included."""
    ranked = sorted(records, key=lambda record: -record["seconds"])[:SLOWEST_SHOWN]
    rows = [f"| `{each['name']}` | {each['outcome'].capitalize()} | {each['seconds']:.0f} s |" for each in ranked]
    return "\n".join(["| Slowest architectures | Outcome | CPU time |", "| --- | --- | --- |", *rows])


def _first_sentence(reason):
    sentence = re.split(r"\.\s|\n| \(e\.g", reason.strip())[0].removesuffix(".")
    return re.sub(r"/\S*/(?=\w+\.py)", "", sentence).replace("|", r"\|")


def _write(records):
    versions = f"transformers {transformers.__version__}, torch {torch.__version__.partition('+')[0]}"
    minutes = sum(record["seconds"] for record in records) / 60
    method = f"Measured with {versions} and {backend.describe()}, in {minutes:.0f} CPU minutes."
    text = f"{summary(records)}\n\n{slowest(records)}\n\n{method}\n"
    PAGE.write_text(SECTION.sub(lambda _: text, PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression to find in the names of classes")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=int, default=240, help="the CPU time limit of one architecture")
    parser.add_argument("--trace-only", action="store_true", help="trace and partition, but build and check nothing")
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to; what it has is not run again")
    outcomes = [*CORRECT, *FAULTS, NOT_RUN]
    parser.add_argument("--again", nargs="*", choices=outcomes, help="rerun these outcomes, or all but one engine")
    parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/models.md")
    options = parser.parse_args()

    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    records = {each["name"]: each for each in map(json.loads, lines) if each["built"] or options.trace_only}
    again = [] if options.again is None else options.again or outcomes[1:]
    names = list(filter(re.compile(options.pattern, re.IGNORECASE).search, ARCHITECTURES))
    pending = [name for name in names if name not in records or records[name]["outcome"] in again]

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("fx2trt").setLevel(logging.ERROR)
    if len(pending) > 1:  # So that no process repeats the first call's imports.
        check("LlamaForCausalLM", builds=not options.trace_only)
        worker.stop_idle()
    gc.freeze()  # A collection in a forked process would copy every page that holds an object.
    for record in sweep(pending, options):
        records[record["name"]] = record
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(record), file=file)
        print("{name}: {outcome}, {seconds} s. {reason:.400}".format(**record), flush=True)

    chosen = [records[name] for name in names]
    print(f"\n{summary(chosen)}\n\n{slowest(chosen)}")
    if options.write:
        if options.trace_only or len(names) < len(ARCHITECTURES):
            return "Nothing is written: that takes every architecture, built and checked."
        _write(chosen)
    return any(record["outcome"] in FAULTS for record in chosen)


if __name__ == "__main__":
    sys.exit(main())
