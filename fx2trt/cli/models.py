"""Loads the model that a command line names."""

import contextlib
import importlib
import importlib.util
import inspect
import logging
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fx2trt.cli.file_kinds import Kind, kind_of
from fx2trt.cli.sources import from_python
from fx2trt.cli.unloaded import watching_loads
from fx2trt.cli.weights import load_weights
from fx2trt.core.torch_compat import define_quantized_ops
from fx2trt.errors import Fx2TrtError, InputError, warn
from fx2trt.tracer.eager.example import set_eval
from fx2trt.tracer.eager.models import as_module
from fx2trt.tracer.ir.origin import origin_of_error

_FILE_NAME = re.compile(r"^[./\\]|/.*/|\.(pt2?|pth|ckpt|bin|ts|torchscript|safetensors|onnx|py)$")
_WITH_CODE = "Name the model's class and add the weights, as in model.py:Net --weights"


def load_model(
    name: str, *, random_weights: bool = False, weights: Path | None = None, weights_key: str | None = None
) -> nn.Module | ExportedProgram:
    if weights and random_weights:
        raise InputError("Give either --weights or --random-weights.")
    if weights_key is not None and not weights:
        raise InputError("--weights-key needs --weights.")
    is_code = ":" in name and not Path(name).exists()
    if random_weights and (is_code or file_kind(name)):
        raise InputError("--random-weights is for torchvision, timm and Hugging Face names.")
    directory = os.getcwd()
    try:
        with contextlib.redirect_stdout(sys.stderr), watching_loads() as loads:  # Standard output may be JSON.
            found = from_python(name) if is_code else _load(name, random_weights or weights is not None)
    except Fx2TrtError:
        raise
    except SystemExit as error:
        raise InputError(
            f"{name} exits when it is imported. Put the code that runs it as a script under "
            '`if __name__ == "__main__":`.'
        ) from error
    except Exception as error:  # Each library has errors of its own, and a callable may raise any.
        origin = origin_of_error(error)
        line = origin.cite() if is_code and origin.file and Path(origin.file).is_file() else ""
        raise InputError(f"{name} can't be loaded. {type(error).__name__}: {error}{line}") from error
    finally:
        os.chdir(directory)  # A script may change it, and the command's other paths are relative to it.
    if not (callable(found) or isinstance(found, ExportedProgram)):
        raise InputError(f"{name} produced a {type(found).__name__}, not an nn.Module.")
    model = found if isinstance(found, ExportedProgram) else as_module(found)
    if weights:
        load_weights(as_module(model), weights, weights_key)  # A program's module shares its tensors.
    elif is_code:
        loads.warn_of_unloaded(as_module(model), name)
    if isinstance(model, nn.Module):
        _finish(model)
    if weights and not (is_code or file_kind(name)) and hasattr(model, "transform_input"):  # GoogLeNet, Inception v3.
        warn(
            f"{name} is built with transform_input=False, but torchvision's pretrained model and those fine-tuned "
            "from it have True. For such weights, name a function that builds it that way, as in model.py:build."
        )
    return model


def _finish(model: nn.Module) -> None:
    """Ends with `eval()`, as a script would. Some layers compute tables from their weights in it, as TinyViT's do."""
    with contextlib.suppress(NotImplementedError):  # The module of an exported program.
        model.eval()
    set_eval(model)  # As lowering would, but with a warning that a command line can't act on.


def file_kind(name: str) -> Kind | None:
    """The kind of the model file `name`, or None if it names no file. Raises InputError if it is of no use as one."""
    path = Path(name)
    if not path.is_file():
        if _FILE_NAME.search(name) and ":" not in name and not path.is_dir():
            raise InputError(f"There is no file {name}.")
        return None
    kind = kind_of(path)
    if kind in (Kind.EXPORTED, Kind.TORCHSCRIPT):
        return kind
    if name.isidentifier() and _zoo_with(name):  # A file that happens to be named after the model.
        return None
    raise InputError(_why_unusable(path, kind))


def _why_unusable(path: Path, kind: Kind) -> str:
    if path.suffix == ".py" and kind is Kind.UNKNOWN:
        classes = re.findall(r"^class (\w+)", path.read_text(errors="replace"), re.MULTILINE)
        example = f"{path}:{classes[-1] if classes else 'Net'}"
        return f"{path} is Python code. Add the name of the model's class or function, as in {example}."
    advice = {
        Kind.ONNX: "fx2trt takes PyTorch models. Give the one that it was exported from, as in model.py:Net --weights "
        "FILE, or build the ONNX model with trtexec --onnx or tensorrt_rtx --onnx.",
        Kind.PICKLE: f"It holds a state dict or other data, but not the model's code. {_WITH_CODE} {path}.",
        Kind.PICKLED_MODULE: "If you trust it, write a function that returns torch.load(FILE, weights_only=False), and "
        "name that, as in model.py:load. Or save its state_dict(), and use model.py:Net --weights FILE.",
        Kind.SAFETENSORS: f"It holds a state dict, which is only weights, without the model's code. {_WITH_CODE} "
        f"{path}. For a Hugging Face model, give its directory.",
        Kind.ARCHIVE: "It is already lowered. Use fx2trt.load, `fx2trt inspect` or `fx2trt check` on it.",
        Kind.PLAN: "It is already built. Give the PyTorch model instead.",
        Kind.UNKNOWN: "A model file must come from torch.export.save or torch.jit.save.",
    }
    return f"{path} can't be loaded as a model: it is {kind.value}. {advice.get(kind, '')}".rstrip()


def _load(name: str, random_weights: bool) -> object:
    kind = file_kind(name)
    if kind is Kind.TORCHSCRIPT:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.load` is deprecated")  # Our call, so not the user's concern.
            return torch.jit.load(name, map_location="cpu").eval()
    if kind is Kind.EXPORTED:
        define_quantized_ops()  # The file may name them, and torch.export.load doesn't import them.
        return _from_export(name)

    library, slash, model = name.partition("/")
    if Path(name).is_dir() and not any(Path(name).glob("*config.json")):
        raise InputError(
            f"{name} is a directory without a config.json, so not a Hugging Face model. {_WITH_CODE} FILE."
        )
    if Path(name).is_dir() or (slash and library not in _ZOOS):
        return _from_transformers(name, random_weights).eval()
    zoo = library if slash else _zoo_with(name)
    if zoo is None:
        raise InputError(
            f"{name} is not a .pt2 file, a TorchScript file, a model.py:Class, a package.module:callable, a Hugging "
            f"Face owner/name, or a torchvision or timm model (installed: {', '.join(_zoos()) or 'neither'})."
        )
    return _ZOOS[zoo](model or name, random_weights).eval()


def _from_export(name: str) -> ExportedProgram:
    """Loads a .pt2 file. Torch logs the cause of a failure with a traceback, and then raises a vaguer error."""
    causes: list[BaseException | None] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info:
            causes.append(record.exc_info[1])
        return not record.exc_info

    log = logging.getLogger("torch.export")
    log.addFilter(keep_cause)
    try:
        with open(name, "rb") as file:  # Given a path, torch would insist on the suffix.
            return torch.export.load(file)
    except Exception as error:
        raise (causes[0] if causes and causes[0] else error) from None
    finally:
        log.removeFilter(keep_cause)


def _library(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        raise InputError(f"This model needs {name}, which is not installed: `pip install {name}`.")
    return importlib.import_module(name)


def _from_torchvision(name: str, random_weights: bool) -> Any:
    models = _library("torchvision").models
    options = {"weights": None if random_weights else "DEFAULT"}
    if random_weights and "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
        options["weights_backbone"] = None
    return models.get_model(name, **options)


def _from_timm(name: str, random_weights: bool) -> Any:
    return _library("timm").create_model(name, pretrained=not random_weights)


def _from_transformers(name: str, random_weights: bool) -> Any:
    """Loads a Hugging Face model as the class that its checkpoint was saved from, so that its head is included."""
    transformers = _library("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    saved_class = getattr(transformers, (config.architectures or [""])[0], None)
    if config.architectures and saved_class is None:
        warn(
            f"{name} was saved from {config.architectures[0]}, which transformers lacks, so its base model is used, "
            "without a head. To keep the head, name a function that loads the model, as in model.py:build."
        )
    if random_weights:
        return saved_class(config) if saved_class else transformers.AutoModel.from_config(config)
    return (saved_class or transformers.AutoModel).from_pretrained(name)


_ZOOS = {"torchvision": _from_torchvision, "timm": _from_timm}


def _zoos() -> list[str]:
    return [library for library in _ZOOS if importlib.util.find_spec(library)]


def _zoo_with(name: str) -> str | None:
    if "torchvision" in _zoos() and name.lower() in _library("torchvision").models.list_models():
        return "torchvision"
    if "timm" in _zoos() and _library("timm").is_model(name):
        return "timm"
    return None
