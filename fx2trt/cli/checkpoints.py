"""Reads a file of weights without running any code that it names."""

import importlib.util
import re
from pathlib import Path

import torch

from fx2trt.cli.file_kinds import Kind, kind_of
from fx2trt.errors import InputError

# Training scripts save their arguments and metrics beside the weights, and weights_only refuses those types.
_BOOKKEEPING = """
    argparse.Namespace types.SimpleNamespace datetime.date datetime.datetime datetime.timedelta
    pathlib.PosixPath pathlib.WindowsPath pathlib._local.PosixPath pathlib._local.WindowsPath
    numpy.dtype numpy.ndarray numpy.core.multiarray.scalar numpy.core.multiarray._reconstruct
    numpy._core.multiarray.scalar numpy._core.multiarray._reconstruct
"""
SHARDS_ADVICE = (
    "--weights takes one file with all the weights. Give a Hugging Face directory as MODEL, or name a function that "
    "loads the shards, as in model.py:build."
)


class Skipped:
    """Stands in for an object that is no weight, and discards its content."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> object:
    """Returns what a safetensors file or a file from torch.save holds, with its tensors on the CPU."""
    if path.is_dir():
        raise InputError(f"--weights takes a file, and {path} is a directory. Give a Hugging Face directory as MODEL.")
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.name.endswith(".index.json"):
        raise InputError(f"{path} lists the shards of a checkpoint. {SHARDS_ADVICE}")
    kind = kind_of(path)
    if kind in (Kind.TORCHSCRIPT, Kind.EXPORTED):
        raise InputError(f"{path} is {kind.value}, not a state dict. Give it as MODEL, without --weights.")
    if kind not in (Kind.PICKLE, Kind.PICKLED_MODULE, Kind.SAFETENSORS):
        raise InputError(f"{path} is {kind.value}. --weights takes a safetensors file or a state dict from torch.save.")
    if kind is Kind.SAFETENSORS and importlib.util.find_spec("safetensors") is None:
        raise InputError(f"{path} needs safetensors, which is not installed: `pip install safetensors`.")
    try:
        return _read_safetensors(path) if kind is Kind.SAFETENSORS else _read_pickle(path)
    except Exception as error:  # Neither library has one error for a file that it can't read.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds a pickled {refused[1]}, which weights_only=True refuses. If you trust the file, "
                "load it in Python with weights_only=False, and save only the model's state_dict()."
            ) from error
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        cause = "is damaged" if kind is Kind.SAFETENSORS else "is damaged, or not from torch.save's default pickling"
        raise InputError(f"{path} {cause}. {type(error).__name__}: {reason}") from error


def _read_pickle(path: Path) -> object:
    # Given a path, torch.load would go by its suffix.
    with path.open("rb") as file, torch.serialization.safe_globals([(Skipped, name) for name in _BOOKKEEPING.split()]):
        return torch.load(file, map_location="cpu", weights_only=True)


def _read_safetensors(path: Path) -> object:
    from safetensors.torch import load_file

    return load_file(path)
