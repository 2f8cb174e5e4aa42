"""`fx2trt lower`: builds a model's engines, and writes an archive or a bare plan."""

import argparse
import time
from pathlib import Path

from fx2trt import backend
from fx2trt.cli.outputs import check_output, write_output
from fx2trt.cli.request import load_request
from fx2trt.errors import InputError, UnsupportedError, warn_of_no_effect
from fx2trt.lowering.meta_weights import explaining_meta_weights
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.whole import lower_whole
from fx2trt.runtime.archive import ops, save
from fx2trt.runtime.archive.saving import ops_of
from fx2trt.runtime.lowered_module import LoweredModule, format_range

_PLAN_SUFFIXES = (".engine", ".plan")


def run(options: argparse.Namespace) -> int:
    output: Path = options.output
    check_output(output)
    suffix, with_reference = output.suffix.lower(), options.with_reference
    wants_plan = options.format != "archive" if options.format else suffix in _PLAN_SUFFIXES
    if with_reference and (wants_plan or vars(options).setdefault("device", "cpu") != "cpu"):
        raise InputError("--with-reference is for an archive, of a model that is lowered with --device cpu.")
    if wants_plan and "mutable_weights" in options:
        raise InputError("--mutable-weights is for an archive, since a bare plan would not hold those weights.")
    if wants_plan and getattr(options, "in_place_kv_cache", False):
        raise InputError("--in-place-kv-cache is for an archive, since nothing would check a bare plan's capacity.")
    if wants_plan:
        warn_of_no_effect("a bare plan has no self-check", self_check_inputs=vars(options).pop("self_check_inputs", ""))
        options.require_full_compilation = True
        options.in_place_kv_cache = False  # Nothing would check the capacity, or bind the cache twice.
        options.trace_all_sizes = False  # A plan holds one trace, so lowering warns of the sizes that it leaves out.
    warn_of_no_effect("pass it to fx2trt.load instead", cuda_graph_batch_size="cuda_graph_batch_size" in options)
    request = load_request(options)

    started = time.perf_counter()
    with explaining_meta_weights(request.model):  # A model that is lowered in parts could not be stored.
        lowered = lower_whole(request.model, request.args, LoweringOptions.from_keywords(request.keywords))
    seconds = time.perf_counter() - started
    custom_ops = ops.custom_ops_among(ops_of(lowered))
    if wants_plan:
        if lowered.variants:
            raise UnsupportedError(
                f"The requested sizes need {len(lowered.variants) + 1} traces, and a bare plan holds one. "
                f"Write an archive, or give --input the sizes of one trace.\n{_sizes_of_traces(lowered)}"
            )
        plan = lowered.engine.plan
        if checks := lowered.signature.value_checks:
            lines = checks[0].partition("\n")[2]
            raise UnsupportedError(
                f"A bare plan can't check the model's conditions on tensor values. Write an archive.\n{lines}"
            )
        write_output(output, plan)
    else:
        save(lowered, output, with_reference=with_reference, allow_ops=custom_ops)
    print(f"Wrote {output}: {output.stat().st_size / 1e6:.1f} MB, built by {backend.describe()} in {seconds:.0f} s")
    print(lowered.summary())
    if options.random_weights:
        print("No weights were loaded, so they are random.")
    if not (wants_plan or options.format or suffix == ".fx2trt"):
        print(
            f"Note: {output} is an fx2trt archive, for fx2trt.load. For a bare plan, which trtexec and TensorRT's "
            "runtime can load, add --format plan or end the name in .engine or .plan."
        )
    if custom_ops and not wants_plan:
        print(f"It calls custom ops. Import them, and load it with allow_ops={custom_ops}.")
    return 0


def _sizes_of_traces(lowered: LoweredModule) -> str:
    return "\n".join(
        "  " + ", ".join(f"{name}: {format_range(spec.range_in(0))}" for name, spec in trace.input_specs.items())
        for trace in (lowered, *lowered.variants)
    )
