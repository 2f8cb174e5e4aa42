"""`fx2trt export-triton`: writes an archive to a Triton model repository, for the TensorRT or the Python backend."""

import argparse
import functools
import importlib
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fx2trt.backend import has_gpu
from fx2trt.cli.outputs import refuse_to_overwrite, writing
from fx2trt.core.signature import as_pairs
from fx2trt.errors import Fx2TrtError, InputError, NoEffectWarning, UnsupportedError, warn
from fx2trt.runtime import triton
from fx2trt.runtime.archive import Manifest, load, ops, read_manifest, read_plan
from fx2trt.runtime.archive.engines import EngineInfo
from fx2trt.runtime.triton_python import endpoint
from fx2trt.runtime.triton_python.generation import generation_endpoint
from fx2trt.runtime.variants import describe_call
from fx2trt.serialization.files import require_regular_file, write_atomically

_CHUNK_BYTES = 16 << 20


class _Export(NamedTuple):
    model: Iterable[Any]
    """The contents of the plan or the archive, in pieces."""
    config: str
    model_py: str | None
    notes: list[str]
    """What the server needs, and how clients must call the model."""


def run(options: argparse.Namespace) -> int:
    name = options.archive.stem if options.name is None else options.name
    _check_options(options, name)
    directory, is_python = options.repository / name, options.backend == "python"
    path = directory / str(options.model_version) / (endpoint.ARCHIVE_NAME if is_python else "model.plan")
    editable = [directory / "config.pbtxt", *[path.with_name("model.py")] * is_python]
    outputs = [path, *editable, *map(_beside, editable)]
    refuse_to_overwrite(outputs, [options.archive])
    for output in outputs:
        with writing(output):
            require_regular_file(output)

    export = (_for_python if is_python else _for_tensorrt)(read_manifest(options.archive), name, options)
    with writing(directory):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, export.model)
        texts = filter(None, [export.config, export.model_py])
        written = [path, *(_write_unless_edited(file, text) for file, text in zip(editable, texts, strict=True))]
    print(f"Wrote {', '.join(map(str, written[:-1]))} and {written[-1]}.", *export.notes, sep="\n")
    return 0


def _check_options(options: argparse.Namespace, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(
            f"{name!r} is not a valid model directory name. Pass --name, with letters, digits and _ . - only."
        )
    if options.backend == "python" and not name.isascii():
        raise InputError(f"{name!r} is not ASCII, so a server in the C locale can't import it. Pass another --name.")
    if options.model_version < 1:
        raise InputError(f"--model-version is {options.model_version}; it must be at least 1.")
    if not 0 <= (options.max_queue_delay or 0) < 2**64:
        raise InputError(f"--max-queue-delay is {options.max_queue_delay}; it must be a number of microseconds.")
    if options.backend != "python" and (options.allow_ops or options.modules or options.allow_host_code):
        raise InputError("--allow-ops, --import and --allow-host-code need --backend python.")
    if options.assume_independent and not options.batching:
        warn("--assume-independent has no effect without batching.", NoEffectWarning)
    for module in options.modules:
        if not all(map(str.isidentifier, module.split("."))):
            raise InputError(f"--import has {module!r}, which is not the name of a module, such as mylib.ops.")


def _for_tensorrt(manifest: Manifest, name: str, options: argparse.Namespace) -> _Export:
    engine, signature = triton.servable_engine(manifest), manifest.signature
    if manifest.variants:
        warn(f"The model has {len(manifest.traces)} traces, and Triton runs one plan, so it serves only the example's.")
    batch, batch_notes = _choose_batch(engine, [manifest], options)
    notes = [*_requirements(manifest.engines.values()), *batch_notes]
    if signature is not None:
        notes += _tensor_notes(engine, [*signature.input_paths, *signature.engine_output_paths], manifest)
    config = triton.config(engine, name, batch, _queue_delay(options, batch))
    return _Export([read_plan(options.archive)], config, None, notes)


def _for_python(manifest: Manifest, name: str, options: argparse.Namespace) -> _Export:
    modules, load_options = _load_settings(manifest, options)
    packages = ["fx2trt", *["transformers"] * bool(manifest.generation), *modules]
    notes = [f"The server's Python needs {', '.join(packages)}.", *_requirements(manifest.all_engines.values())]
    if manifest.has_reference:
        notes.append("A server without a GPU runs the model in the reference evaluator.")
    if manifest.generation:
        tensors, batch = generation_endpoint(manifest), 0
        notes.append(f"Each request is one call of generate, with {', '.join(x.name for x in tensors.inputs)}.")
    else:
        run_once = functools.partial(_run_once, options.archive, modules, load_options)
        tensors = endpoint.endpoint_of(manifest, run_once)
        _warn_of_other_traces(manifest, tensors.traces)
        batch, batch_notes = _choose_batch(tensors, [manifest.traces[index] for index in tensors.traces], options)
        notes += [*batch_notes, *_tensor_notes(tensors, tensors.paths, manifest)]
    config = triton.python_config(tensors, name, batch, _queue_delay(options, batch), manifest.has_reference)
    return _Export(_chunks(options.archive), config, endpoint.model_py(tensors, modules, load_options), notes)


def _warn_of_other_traces(manifest: Manifest, served: Sequence[int]) -> None:
    for position, trace in enumerate(manifest.traces):
        if position not in served and trace.signature:
            call = describe_call(trace.signature.parameters)
            warn(f"Triton won't serve trace {position + 1}, for {call}, since its tensors differ from the example's.")


def _queue_delay(options: argparse.Namespace, batch: int) -> int:
    if options.max_queue_delay is not None and not batch:
        warn("--max-queue-delay has no effect without batching.", NoEffectWarning)
    return options.max_queue_delay or 0


def _load_settings(manifest: Manifest, options: argparse.Namespace) -> tuple[list[str], dict[str, Any]]:
    """The modules that the server imports, and its arguments for `load`. The archive can't grant itself any trust."""
    allowed = ops.parse_allowed(options.allow_ops)
    if missing := ops.custom_ops_among(manifest.ops, allowed):
        raise InputError(
            f"The archive calls custom ops. If you trust it, pass --allow-ops {' '.join(missing)}, and --import with "
            "the modules that define them."
        )
    if (custom := ops.custom_ops_among(manifest.ops)) and not options.modules:
        raise InputError(f"The server must define {', '.join(custom)}. Pass --import with the modules that do so.")
    if any(x.provenance.version_compatible for x in manifest.all_engines.values()) and not options.allow_host_code:
        raise InputError("The archive's plans contain code that runs on the CPU. To trust it, pass --allow-host-code.")
    modules = [*options.modules, *["torchvision"] * any(op.startswith("torchvision.") for op in manifest.ops)]
    return modules, {"allow_ops": sorted(allowed), "allow_host_code": options.allow_host_code}


def _run_once(archive: Path, modules: Sequence[str], load_options: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the flat outputs of a split model for random inputs."""
    try:
        for name in modules:
            importlib.import_module(name)
        module: Any = load(archive, None if has_gpu() else "cpu", **load_options)
        inputs = [spec.to_random_tensor() for spec in module.input_specs.values()]
        return list(map(as_pairs, module.signature.call_unchecked(module.run_core, [*inputs, *module.state])))
    except (Fx2TrtError, ImportError) as error:
        raise UnsupportedError(
            "An older release split this model without recording its outputs, so it must run once to be exported. "
            f"Export it on a machine that can run it, or lower it again. {error}"
        ) from error


def _choose_batch(
    tensors: triton.Tensors, traces: Sequence[Manifest], options: argparse.Namespace
) -> tuple[int, list[str]]:
    """Returns Triton's `max_batch_size`, and notes that explain it."""
    known = [(x.interface.batching, x.signature) for x in traces if x.interface and x.signature]
    axes = {axis for each, signature in known for axis in (*each.inputs, *signature.without_checks(each.outputs))}
    doubts = [each for each, _ in known if each.dependence and not options.assume_independent]
    batch = triton.largest_batch(tensors) if options.batching and axes <= {0} else 0
    if not options.batching:
        notes = []
    elif not batch:
        notes = ["Batching is off: it needs a dimension 0 that all tensors share and whose range starts at 1."]
    elif certain := [each.dependence for each in doubts if each.is_certain]:
        batch, notes = 0, [f"Batching is off, since requests could affect each other: {certain[0]}"]
        notes.append("If you know that they don't, pass --assume-independent.")
    else:
        notes = [f"It batches up to {batch} samples along dimension 0."]
        if doubts or not known:
            notes[0] += " If the model mixes them, pass --no-batching"
            notes[0] += f": {doubts[0].dependence}" if doubts else "."
    return batch, notes


def _requirements(engines: Iterable[EngineInfo]) -> list[str]:
    notes = []
    for made in (engine.provenance for engine in engines):
        notes.append(
            f"The server needs {made.tensorrt}{f' on {made.system}' if made.system else ''}, and a GPU of {made.gpus}."
        )
        if made.plugins:
            notes.append(f"It also needs these plugins: {', '.join(map(str, made.plugins))}.")
    return list(dict.fromkeys(notes))


def _tensor_notes(tensors: triton.Tensors, paths: Sequence[str], manifest: Manifest) -> list[str]:
    pairs = zip([*tensors.inputs, *tensors.outputs], paths, strict=True)
    notes = [f"  {tensor.name} is {path}" for tensor, path in pairs if tensor.name != path]
    if (signature := manifest.signature) is not None:
        if signature.writes:
            notes.append("The server keeps no state: clients send it in, and get its new value back.")
        if signature.complex_inputs or signature.complex_outputs:
            notes.append("Complex tensors are passed as real ones, with a last axis for the two parts.")
    return notes


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")


def _heading(text: bytes) -> bytes:
    return b"# Written by fx2trt export-triton, which replaces it unless it was edited (%08x)." % zlib.crc32(text)


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def _write_unless_edited(path: Path, text: str) -> Path:
    if path.exists():
        heading, _, old = path.read_bytes().partition(b"\n")
        if heading != _heading(old):
            warn(f"{path} was edited, so it is kept. Compare it with the new one.")
            path = _beside(path)
    write_atomically(path, [_heading(text.encode()), b"\n", text.encode()])
    return path
