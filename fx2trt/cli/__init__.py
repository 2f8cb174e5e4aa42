"""The `fx2trt` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fx2trt import __version__
from fx2trt.errors import Fx2TrtError, Fx2TrtWarning

_LOWER_HELP = """\
MODEL is one of
  model.pt2                       a file from torch.export.save (load only files that you trust)
  package.module:callable         something that returns an nn.Module, or is one
  torchvision/resnet50            a torchvision model
  timm/resnet50.a1_in1k           a timm model; a bare name is looked up in both
  google-bert/bert-base-uncased   a Hugging Face model, or a folder that holds one

INPUT is [NAME=]SHAPE[:DTYPE], where a size is N, MIN..MAX or MIN..OPT..MAX
  --input 1..8x3x224x224
  --input input_ids=1..8x1..128..512:int64 --input attention_mask=1..8x1..128..512:int64
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fx2trt", description="Turns PyTorch models into TensorRT engines.")
    parser.add_argument("--version", action="version", version=f"fx2trt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    lower = commands.add_parser(
        "lower",
        help="build an engine and write its plan",
        epilog=_LOWER_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    lower.add_argument("model", metavar="MODEL")
    lower.add_argument(
        "-i", "--input", action="extend", nargs="+", default=[], help="one input each; a .pt2 file has its own"
    )
    lower.add_argument("-o", "--output", type=Path, required=True, help="where to write the plan")
    lower.add_argument("--random-weights", action="store_true", help="download no weights for a named model")
    lower.add_argument("--precision", choices=["fp32", "fp16", "bf16", "int8", "fp8"], help="default: the model's own")
    lower.add_argument(
        "--samples", type=Path, metavar="FILE", help="real inputs from torch.save, to calibrate, guard and verify on"
    )
    lower.add_argument(
        "--keep-fp32", action="extend", nargs="+", default=[], metavar="NAME", help="module paths, patterns or nodes"
    )
    lower.add_argument("--no-overflow-guard", dest="overflow_guard", action="store_false", help="measure no ranges")
    lower.add_argument("--tolerance", type=float, help="the error that verification allows")
    lower.add_argument("--no-verify", dest="verify", action="store_false", help="don't compare with eager")
    lower.add_argument("--no-tf32", dest="tf32", action="store_false", help="keep float32 products exact")
    lower.add_argument("--device", help="a GPU, or cpu to verify in the reference evaluator")
    lower.add_argument("-v", "--verbose", action="store_true", help="print TensorRT's log")

    commands.add_parser("check", help="test this machine's set-up, and print a summary for a bug report")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, Fx2TrtWarning):
            print(f"fx2trt: warning: {message}", file=sys.stderr)
        else:
            show_other_warning(message, category, *where)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            # Imported late, so that --help needs neither torch nor TensorRT.
            if options.command == "check":
                from fx2trt.cli import check

                return check.run()
            from fx2trt.cli import lower

            return lower.run(options)
    except Fx2TrtError as error:
        print(f"fx2trt: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fx2trt: interrupted", file=sys.stderr)
        return 130
