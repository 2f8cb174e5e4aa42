"""Describes by value all that a module's result can depend on, to compare it with an earlier state or another copy."""

import enum
import hashlib
import re
import types
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from fx2trt.acceleration import lora
from fx2trt.acceleration.finding import is_preprocessor, join
from fx2trt.acceleration.patch import is_class_method, unpatched
from fx2trt.core import object_graph
from fx2trt.core.digests import digest, is_plain, weight_digest
from fx2trt.core.object_graph import is_a
from fx2trt.core.snapshot import derived_names, is_inert_hook, is_library_code
from fx2trt.core.torch_compat import FORWARD_HOOK_ATTRIBUTES, WRAPPER_ATTRIBUTES, submodules_of

_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, np.generic, enum.Enum, range, slice)
_TORCH_ATTRIBUTES = {*vars(nn.Module()), *WRAPPER_ATTRIBUTES}
# Libraries note in these where a model came from and what has been done to it. No `forward` computes with them.
_NOTES = re.compile(
    r"_?name_or_path|_commit_hash|_class_name|_use_default_values|_?(diffusers|transformers)_version|architectures"
    r"|_is_hf_initialized|_output_capturing_hooks_installed|peft_config|_hf_peft_config_loaded|generation_config"
    r"|model_card_data|_model_card_(text|vars)|_weight_conversions|_from_model_config|_use_kernels"
)
_ADAPTER_NOTES = {"active_adapter", "_adapters_disabled", "targeted_module_names", "targeted_parameter_names"}
# These names are too common to ignore in the user's own classes. Methods other than `forward` write and read them.
_NOTES_OF_CLASSES = {
    "SentenceTransformer": {"_similarity", "_similarity_fn_name", "_similarity_pairwise"},
    "InputModule": {"_prompt_length_mapping"},
}


@dataclass
class Description:
    """Short texts that are equal if what they stand for is, by the paths of the attributes."""

    settings: dict[str, str] = field(default_factory=dict)
    """Classes, attributes, hooks, and the user's own code with the variables that it uses."""
    weights: dict[str, str] = field(default_factory=dict)
    """The dtype, shape and digest of each parameter and buffer. Those of a LoRA follow its base weight's."""
    training: list[str] = field(default_factory=list)
    """The submodules that are in training mode."""


class ModuleState:
    """A module as it is now. LoRA layers appear as their base layers, with `scale` times their own scale."""

    def __init__(self, module: nn.Module, scale: float = 1.0) -> None:
        self.description, self.scale = Description(), scale
        self.tensors: dict[str, torch.Tensor] = {}
        self.lora_layers: dict[str, Any] = {}
        """The LoRA layers, by the name of their base weight."""
        self._modules: dict[str, nn.Module] = {}
        self._known: dict[int, tuple[object, str]] = {}
        self._collect(module, "", ())
        for path, part in self._modules.items():
            self._describe(part, path)
        for name, layer in self.lora_layers.items():
            for adapter in lora.adapters_of(layer) or ():
                factors = self._text([layer.lora_A[adapter].weight, layer.lora_B[adapter].weight])
                self.description.weights[name] += f" + {layer.scaling[adapter] * scale:.12g} * {factors}"
        self.devices = {tensor.device for tensor in self.tensors.values()}

    def _collect(self, module: nn.Module, path: str, parents: tuple[int, ...]) -> None:
        if path and lora.adapters_of(module) is not None:
            self.lora_layers[f"{path}.weight"] = module
            self._known.setdefault(id(module), (module, f"the module {path}"))
            module = module.get_submodule("base_layer")
        self._modules[path] = module
        self._known.setdefault(id(module), (module, f"the module {path}"))
        for name, child in _children(module):
            if id(child) not in parents:
                self._collect(child, join(path, name), (*parents, id(module)))

    def _describe(self, module: nn.Module, path: str) -> None:
        settings, skipped = self.description.settings, _TORCH_ATTRIBUTES | derived_names(module)
        if type(module).__module__.startswith("peft.") and not hasattr(module, "prompt_encoder"):
            skipped |= _ADAPTER_NOTES
        if hasattr(type(module), "_fuse_lora_apply"):  # diffusers keeps the arguments of `fuse_lora` there.
            skipped |= {"lora_scale", "_safe_fusing"}
        for base in type(module).__mro__ if is_library_code(type(module)) else ():
            skipped |= _NOTES_OF_CLASSES.get(base.__name__, set())
        own_code = [self._text(base) for base in type(module).__mro__ if not is_library_code(base)]
        settings[join(path, "<class>")] = type(module).__name__
        if own_code:
            settings[join(path, "<code>")] = _hashed(own_code)
        if children := _children(module):
            settings[join(path, "<submodules>")] = _hashed([name for name, _ in children])
        if path and (hooks := _hooks_of(module)):  # The module's own hooks run in Python, around its engines.
            settings[join(path, "<hooks>")] = self._text(hooks)
        if self.scale != 1 and hasattr(type(module), "scale_layer"):  # An adapter that is traced as it is.
            settings[join(path, "<scale>")] = repr(self.scale)
        if module.training:
            self.description.training.append(path)
        for name, value in list(vars(module).items()):
            if not (name in skipped or _NOTES.fullmatch(name) or is_class_method(module, name, value)):
                settings[join(path, name)] = self._text(value)
        for read in (module.named_parameters, module.named_buffers):
            for name, tensor in read(path, recurse=False, remove_duplicate=False):
                self.tensors[name], self.description.weights[name] = tensor, self._text(tensor)

    def _text(self, value: Any) -> str:
        if is_a(value, _SCALARS):
            return text if len(text := repr(value)) <= 40 else _hashed(text)
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            self._known[id(value)] = value, self._new_text(unpatched(value))
        return self._known[id(value)][1]

    def _new_text(self, value: Any) -> str:
        kind = type(value)
        if is_a(value, torch.Tensor):
            return f"{value.dtype} {list(value.shape)} {self._values_of(value)}"
        if kind is np.ndarray:
            return _hashed(
                [value.shape, value.dtype, self._text(value.tolist()) if value.dtype.hasobject else value.tobytes()]
            )
        if is_a(value, (types.ModuleType, types.BuiltinFunctionType)) or (is_a(value, type) and is_library_code(value)):
            return str(value.__name__)
        if is_preprocessor(kind) or kind is torch.device:  # Devices are compared through the weights.
            return kind.__name__
        if kind is types.CodeType:
            return _hashed([value.co_code, value.co_names, self._text(value.co_consts)])
        _, attributes, items, names = object_graph.contents_of(value)
        if is_a(value, nn.Module):
            attributes["<hooks>"] = _hooks_of(value)
            attributes = {name: x for name, x in attributes.items() if not name.startswith(FORWARD_HOOK_ATTRIBUTES)}
        if kind is types.FunctionType:
            items = [value.__qualname__, *items] if is_library_code(value) else [value.__code__, *items]
        is_config = kind.__name__.endswith(("Config", "FrozenDict"))
        if is_a(value, dict) and kind not in (dict, OrderedDict) and is_config:
            attributes, items = {**attributes, **{str(key): item for key, item in dict.items(value)}}, []
        if is_config and not is_a(value, type):  # Loading a model notes the dtype of its weights there.
            attributes.pop("dtype", None)
        named = [
            (name, self._text(x)) for name, x in sorted({**attributes, **names}.items()) if not _NOTES.fullmatch(name)
        ]
        texts = list(map(self._text, items))
        if is_a(value, (set, frozenset)):
            texts.sort()
        if not (
            named or texts or is_a(value, (type, *object_graph.CONTAINERS, tuple))
        ) and not object_graph.is_plain_class(kind):
            texts = [re.sub(r"0x[0-9a-f]+", "", repr(value))]  # For example a path, a fraction or one of torch's ops.
        return _hashed(["list" if kind is tuple else kind.__name__, named, texts])  # A config's JSON has no tuples.

    def _values_of(self, tensor: torch.Tensor) -> str:
        if tensor.is_meta or not tensor.numel():
            return "without data"
        if is_plain(tensor):
            return weight_digest(tensor).hex()[:32]
        if hasattr(tensor, "__tensor_flatten__"):
            return self._text(vars(tensor))
        return digest(tensor)[:32]

    def value_of(self, name: str, with_lora: bool) -> torch.Tensor:
        layer = self.lora_layers.get(name) if with_lora else None
        return self.tensors[name].detach() if layer is None else lora.merged_weight(layer, self.scale)


def without_lora(weight: str) -> str:
    """The part of an entry of `Description.weights` that stands for the base weight."""
    return weight.partition(" + ")[0]


def other_weights(before: Description, now: Description, mutable: Collection[str]) -> list[str]:
    """The names of the weights that differ in a way that an update of the `mutable` ones can't make up for."""

    def fixed_part(name: str, text: str) -> str:
        return text.partition("]")[0] if name in mutable else text

    names = {**before.weights, **now.weights}
    return [x for x in names if fixed_part(x, before.weights.get(x, "")) != fixed_part(x, now.weights.get(x, ""))]


def other_settings(before: Description, now: Description) -> list[str]:
    names = {**before.settings, **now.settings}
    return [name for name in names if before.settings.get(name) != now.settings.get(name)]


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this repeats a module that has several names."""
    return [(name, child) for name, child in list(submodules_of(module).items()) if child is not None]


def _hooks_of(module: nn.Module) -> list[Any]:
    tables = [[x for x in getattr(module, name).values() if not is_inert_hook(x)] for name in FORWARD_HOOK_ATTRIBUTES]
    return tables if any(tables) else []


def _hashed(value: object) -> str:
    return "#" + hashlib.sha256(repr(value).encode()).hexdigest()[:24]
