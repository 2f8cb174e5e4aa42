"""The `fx2trt` command."""

import argparse
import dataclasses
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fx2trt import __version__
from fx2trt.cli import spellings
from fx2trt.cli.command_parser import CommandParser
from fx2trt.cli.messages import with_flags
from fx2trt.core.options import FIELDS
from fx2trt.errors import EagerError, Fx2TrtError, Fx2TrtWarning

_LIST: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
_MODEL_HELP = """\
MODEL is one of
  model.pt2                       a file from torch.export.save (load only files that you trust)
  model.pt                        a TorchScript file, from torch.jit.save
  path/to/model.py:Net            a class or function in a file; add --weights FILE
  package.module:callable         something that returns an nn.Module, is one, or is a method of one
  torchvision/resnet50            a torchvision model
  timm/resnet50.a1_in1k           a timm model; a bare name is looked up in both
  google-bert/bert-base-uncased   a Hugging Face model, or a directory that holds one

INPUT is [NAME=]SHAPE[:DTYPE], where a size is N, MIN..MAX or MIN..OPT..MAX
  --input 1..8x3x224x224
  --input "(1, 3, 224, 224):fp16"
  --input left:1x3,right:1x4
  --input input_ids=1..8x1..128..512:int64 --input attention_mask=1..8x1..128..512:int64
"""
_DTYPE_ERROR = re.compile(r"same dtype|Input type|scalar type")
_DTYPE_HINT = (
    "Each --input needs the dtype that the model takes in PyTorch: float32 by default, or as in 1x128:int64. "
    "To compute in another precision, keep that dtype and add --precision."
)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # A shell leaves the tilde in `--output=~/x`.


def _output_file(text: str) -> Path:
    if text.endswith(("/", os.sep)) and not _path(text).exists():  # Path would drop the slash, and so name a file.
        raise argparse.ArgumentTypeError(f"{text} names a directory; add the name of a file")
    return _path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fx2trt", description="Turns PyTorch models into TensorRT engines.")
    parser.add_argument("--version", action="version", version=f"fx2trt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=CommandParser)

    lower = _add_model_command(commands, "lower", "build a model's engines and store them")
    lower.add_argument(
        "-o", "--output", type=_output_file, required=True, help="an archive; or a bare plan, as .engine or .plan"
    )
    lower.add_argument(
        "--format", type=str.lower, choices=["archive", "plan", "engine"], help="default: by the suffix of -o"
    )
    lower.add_argument(
        "--with-reference", action="store_true", help="let the archive run in the reference evaluator too"
    )

    explain = _add_model_command(
        commands, "explain", "report what would run in engines and what would fall back to PyTorch"
    )
    explain.add_argument(
        "--format", type=str.lower, choices=["text", "json", "html"], help="default: by the suffix of -o, else text"
    )
    explain.add_argument(
        "-o", "--output", type=_output_file, help="where to write the report; default: standard output"
    )

    bench = _add_model_command(commands, "bench", "time a model's engines on a GPU, and compare with other backends")
    bench.add_argument("--batch-sizes", type=int, nargs="+", metavar="N", help="the sizes of dimension 0 to time")
    bench.add_argument("--iterations", type=int, default=200, help="timed calls at each batch size")
    bench.add_argument("--json", action="store_true", help="print JSON")

    inspect = commands.add_parser("inspect", help="show what an archive contains; needs no GPU")
    inspect.add_argument("archive", type=_path, metavar="FILE")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    triton = commands.add_parser("export-triton", help="write an archive as a model of Triton Inference Server")
    triton.add_argument("archive", type=_path, metavar="ARCHIVE")
    triton.add_argument("repository", type=_path, metavar="REPOSITORY", help="the server's model repository")
    triton.add_argument("--name", help="the model's name; default: that of the archive")
    triton.add_argument("--model-version", type=int, default=1, metavar="N")
    triton.add_argument("--max-queue-delay", type=int, metavar="MICROSECONDS", help="how long a batch may wait to fill")
    triton.add_argument("--no-batching", dest="batching", action="store_false", help="for a model that mixes samples")
    triton.add_argument("--assume-independent", action="store_true", help="batch even if ops work across samples")
    triton.add_argument(
        "--backend",
        type=str.lower,
        choices=["tensorrt", "python"],
        default="tensorrt",
        help="tensorrt, the default, serves one plan of standard TensorRT; python serves any archive",
    )
    python = triton.add_argument_group("options of the Python backend")
    python.add_argument("--allow-ops", **_LIST, metavar="OP", help="custom ops that ARCHIVE may call")
    python.add_argument("--import", **_LIST, dest="modules", metavar="MODULE", help="modules with those ops or plugins")
    python.add_argument("--allow-host-code", action="store_true", help="trust the code in version-compatible plans")

    check = commands.add_parser("check", help="test this machine's setup, or an archive's engines on it")
    subject = check.add_mutually_exclusive_group()
    subject.add_argument("archive", type=_path, nargs="?", metavar="FILE", help="run only this archive's self-check")
    subject.add_argument("--full", action="store_true", help="go up to ResNet-50 and BERT, and write a report to share")
    check.add_argument("--device", help="the GPU for FILE, or cpu for the reference evaluator")
    check.add_argument("--allow-ops", **_LIST, metavar="OP", help="custom ops that FILE may call")
    check.add_argument("--import", **_LIST, dest="modules", metavar="MODULE", help="modules that define those ops")
    check.add_argument("--allow-host-code", action="store_true", help="trust the code in version-compatible plans")
    check.add_argument(
        "-o", "--output", type=_output_file, help="where --full writes its report; default: fx2trt-report.json"
    )
    check.add_argument("--time-limit", type=float, metavar="SECONDS", help="how long --full may take; default: 480")
    return parser


def _add_model_command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=purpose, epilog=_MODEL_HELP, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.add_argument("model", type=os.path.expanduser, metavar="MODEL")
    command.add_argument("-i", "--input", "--shapes", **_LIST, help="the inputs' shapes; a .pt2 file has its own")
    command.add_argument("--weights", type=_path, metavar="FILE", help="a safetensors file, or a saved state dict")
    command.add_argument("--weights-key", metavar="KEY", help="which state dict or prefix in that file, such as ema")
    command.add_argument("--random-weights", action="store_true", help="download no weights for a named model")
    command.add_argument(
        "--samples", type=_path, metavar="FILE", help="real inputs from torch.save, for calibration and verification"
    )
    group = command.add_argument_group("options of lower_to_trt")
    for field in FIELDS.values():
        if field.metadata["help"]:
            _add_lowering_option(group, field)
    return command


def _add_lowering_option(group: Any, field: dataclasses.Field[Any]) -> None:
    """Adds the flag of one option. If the flag is not given, the parsed arguments lack the attribute."""
    flag = dict(field.metadata["flag"])
    if isinstance(field.default, bool):
        flag["action"] = "store_false" if field.default else "store_true"
    elif flag.get("type") is int:
        flag.setdefault("metavar", "N")
    elif "choices" in flag:
        flag.setdefault("type", spellings.precision if field.name.endswith("precision") else str.lower)
    own_name = f"--{'no-' if field.default is True else ''}{field.name.replace('_', '-')}"
    names = [*flag.pop("names", ()), own_name]
    group.add_argument(*names, dest=field.name, default=argparse.SUPPRESS, help=field.metadata["help"], **flag)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows can't encode every name or label.
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, Fx2TrtWarning):
            print(f"fx2trt: warning: {with_flags(str(message))}", file=sys.stderr)
        else:
            show_other_warning(message, category, *where)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            # Imported late, so that --help needs neither torch nor TensorRT.
            command = importlib.import_module(f"{__name__}.{options.command.replace('-', '_')}")
            return int(command.run(options))
    except Fx2TrtError as error:
        is_from_model = isinstance(error, EagerError)
        print(f"fx2trt: error: {error if is_from_model else with_flags(str(error))}", file=sys.stderr)
        if is_from_model and getattr(options, "input", None) and _DTYPE_ERROR.search(str(error)):
            print(_DTYPE_HINT, file=sys.stderr)
        return 1
    except (OSError, MemoryError) as error:  # Such as a closed or full standard output.
        print(f"fx2trt: error: {str(error) or 'There is not enough memory.'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fx2trt: interrupted", file=sys.stderr)
        return 130
