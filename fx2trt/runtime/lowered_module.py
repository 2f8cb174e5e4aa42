"""LoweredModule, the nn.Module that `lower_to_trt` returns."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fx2trt.core.interface import Interface
from fx2trt.core.signature import Signature
from fx2trt.core.specs import InputTensorSpec, ShapeRange
from fx2trt.core.torch_compat import buffers_of, has_global_hooks, has_hooks
from fx2trt.errors import InputError, PrecisionWarning, UnsupportedError, warn
from fx2trt.runtime.other_core import Counts, OtherCore, counts_in, counts_of
from fx2trt.runtime.program import Program
from fx2trt.runtime.self_check import SelfCheck, overflows
from fx2trt.runtime.to_device import Conversion, without_casts
from fx2trt.runtime.trt_module import TRTModule, call_in_place
from fx2trt.runtime.variants import Variants, describe_call
from fx2trt.runtime.weights import Update, Weights
from fx2trt.serialization.encoding import torch_name

_NO_LOCK = contextlib.nullcontext()
_IN_PLACE_KEY = "in_place"
"""Marks the state dict of a model that has other engines or outputs than earlier releases gave it."""


class LoweredModule(nn.Module):
    """A lowered model, which takes the same arguments and returns the same structure as the original model.

    `lower_to_trt` and `load` create it. Inputs may be on the CPU or on any GPU: they are copied to the engine's device
    if necessary, and each output is returned on the device where the original model would put it.
    """

    self_check: SelfCheck | str = "the model was not verified, or was stored by an older release"
    """The call that `save` stores so that `load` can check the engines, or the reason why there is none."""
    verification_notes: Sequence[str] = ()
    """Sentences that say which calls verification checked, and which it left out."""
    interface: Interface | None = None
    """The names, output shapes and batch dimensions of the flat tensors, which serving needs."""
    metadata: Any = None
    """Your own JSON, such as class names, which `save` stores and `load` restores."""

    _other_core: OtherCore | None = None

    initial_state: Sequence[torch.Tensor] = ()
    """The values that `reset_state` restores, on the CPU. A tensor that is filled with one value is stored as that."""
    state_positions: Sequence[Sequence[int]] = ()
    """For each of the `variants`, the positions in `state` of the tensors that it takes."""

    def __init__(self, core: TRTModule | Program, signature: Signature, state: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.core = core
        """The TRTModule that runs the model, or for a split model, the Program that runs its engines and fallbacks."""
        self.signature = signature
        """The mapping between the model's nested arguments and results and the flat tensors of `core`."""
        self.verified_error: float | None = None
        """The largest error that verification found, relative to an output's scale, or None if it did not run."""
        self.kept_in_fp32: list[Any] = []
        """The nodes kept in float32 despite `lower_precision`. Each has a `node` name, `op`, `origin` and `reason`."""
        self.kept_in_torch: list[Any] = []
        """The nodes that fall back to PyTorch. Each has a `node` name, `op`, `origin` and `reason`."""
        self._set_state([tensor.to(core.device) for tensor in state])
        self.eval()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._set_state(self.state)
        self._share_weights()

    def also_load_as(self, earlier: OtherCore) -> None:
        """Accepts the state dicts of earlier releases, which split this model as `earlier`, by changing to that."""
        self._other_core = earlier

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if _is_marked(vars(self).get("signature")) or (self._other_core and self._other_core.is_earlier):
            destination[prefix + _IN_PLACE_KEY] = torch.tensor(self.signature.in_place, dtype=torch.int64)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        own: Any = vars(self).get("_own_signature") or vars(self).get("signature")
        in_place = state_dict.pop(prefix + _IN_PLACE_KEY, None)
        if (_is_marked(own) or self._other_core) and any(key.startswith(f"{prefix}core.") for key in state_dict):
            self._choose_core(counts_in(state_dict, f"{prefix}core."), is_earlier=in_place is None)
            if in_place is None:
                self.signature = replace(own.with_capacity_checks(()), repeats=(), in_place=())
                self.self_check, self.interface = "its engines were loaded from a state dict", None
            else:
                self.signature = replace(own, in_place=tuple(in_place.tolist()))
            self._own_signature = own
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _choose_core(self, counts: Counts, *, is_earlier: bool) -> None:
        """Changes to the split that a state dict was saved from, whose engines have the `counts`."""
        other, fits = self._other_core, counts == counts_of(self.core)
        if other is not None and other.counts == counts and (other.is_earlier == is_earlier or not fits):
            self.core, self._other_core = other.swap(self.core)
            return
        # A single engine needs only another signature, but steps are written for their engines.
        has_other_steps = is_earlier and isinstance(self.core, Program) and _is_marked(self.signature)
        if counts and (has_other_steps or (other is not None and not fits)):
            raise InputError(
                "This state dict is of a model that was split into other engines, and does not hold the steps between "
                "them. Lower the model with the same arguments and release, and store it with fx2trt.save."
            )

    def _set_state(self, state: Sequence[torch.Tensor]) -> None:
        with torch.inference_mode(False):  # An inference tensor could not be updated outside of inference mode.
            for index, tensor in enumerate(state):
                self.register_buffer(f"state{index}", tensor.clone() if tensor.is_inference() else tensor)
        self.initial_state = self.initial_state or list(map(_compact_copy, state))

    def add_variants(self, variants: Sequence["LoweredModule"], state_positions: Sequence[Sequence[int]]) -> None:
        """Adds the model's other traces. This module takes over their state, at the `state_positions` of each."""
        if not variants:
            return
        state = dict(enumerate(zip(self.state, self.initial_state, strict=True)))
        for variant, positions in zip(variants, state_positions, strict=True):
            state = dict(zip(positions, zip(variant.state, variant.initial_state, strict=True), strict=False)) | state
            buffers_of(variant).clear()
            variant.initial_state = ()
        self._variants, self.state_positions = Variants(variants), state_positions
        self.initial_state = [state[position][1] for position in sorted(state)]
        self._set_state([state[position][0] for position in sorted(state)])
        errors = [module.verified_error for module in (self, *variants)]
        self.verified_error = None if None in errors else max(filter(None, errors), default=0.0)
        self.kept_in_fp32 = _merged(module.kept_in_fp32 for module in (self, *variants))
        self.kept_in_torch = _merged(module.kept_in_torch for module in (self, *variants))
        self.eval()

    @property
    def variants(self) -> list["LoweredModule"]:
        """The traces for other forms of call, branches or sizes than the example's. Call this module, not them."""
        return list(self._modules.get("_variants") or ())  # type: ignore[arg-type]

    def add_weights(self, weights: Weights) -> None:
        """Adds what `update_weights` needs. This comes after `add_variants`, since all traces share the weights."""
        self._weights = weights.eval()
        self._share_weights()

    def _share_weights(self) -> None:
        if "_weights" in self._modules:
            self._weights.share(self)

    @property
    def mutable_weights(self) -> list[str]:
        """The names, as in the model's state dict, of the weights that `update_weights` can change."""
        return self._weights.names if "_weights" in self._modules else []

    def update_weights(self, weights: nn.Module | Mapping[str, torch.Tensor], *, strict: bool = True) -> None:
        """Copies in new values for the `mutable_weights`, without a trace or a build. The state is left as it is.

        A call in another thread uses either all of the old weights or all of the new ones.

        Args:
            weights: A model like the one that was lowered, or its state dict. Weights that are not mutable may be
                left out, and must otherwise have the values that they had at lowering.
            strict: Whether every mutable weight must be given. If not, the others keep their values.

        Raises:
            InputError: A name, shape, dtype or value can't be accepted. Nothing has changed then.
        """
        if "_weights" not in self._modules:
            raise InputError("This model's weights are built into its engines. Lower it with mutable_weights=True.")
        with self._weights.lock.updating:
            updates = self._staged(self._weights.read(weights, strict))
            with self._weights.lock.exclusive():
                self._commit(updates)
            self._warn_of_overflow()

    def fixed_weights(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which all calls use the same weights, since other threads' updates wait for it."""
        return self._weights.lock if "_weights" in self._modules else _NO_LOCK

    def _staged(self, sources: dict[str, torch.Tensor]) -> dict["LoweredModule", Update]:
        """The first step of an update, which may fail but changes nothing."""
        return {self: self._weights.staged(self, sources)}

    def _commit(self, updates: Mapping["LoweredModule", Update]) -> None:
        for owner, update in updates.items():
            update.apply()
            for module in (owner, *owner.variants) if update.writes else ():
                module.self_check = "its weights were updated after it was lowered"
                module.verified_error, module.verification_notes = None, ()

    def _warn_of_overflow(self) -> None:
        for module, probe in zip((self, *self.variants), self._weights.probes, strict=False):
            if probe and overflows(module, probe):
                warn(
                    "With the new weights, the model returns inf or NaN for inputs on which it did not before. The "
                    "nodes that stay in float32 were chosen for the old weights, so lower the model again.",
                    PrecisionWarning,
                )
                return

    def reset_state(self) -> None:
        """Sets the state back to what it was at lowering, so that the next call is a first call again."""
        with torch.no_grad():
            for tensor, initial in zip(self.state, self.initial_state, strict=True):
                tensor.copy_(initial)

    @property
    def engines(self) -> list[TRTModule]:
        """The model's engines, in execution order, followed by those of its `variants`."""
        return [module for module in self.modules() if isinstance(module, TRTModule)]

    @property
    def engine(self) -> TRTModule:
        """The model's only engine. Raises UnsupportedError if the model is split; use `engines` in that case."""
        if not isinstance(self.core, TRTModule):
            raise UnsupportedError(
                f"This model is split into {len(self.engines)} engine(s) and parts in PyTorch, so it has no single "
                "engine. `engines` lists them, and `kept_in_torch` says why."
            )
        if self.variants:
            warn(f"`engine` answers only calls like the example. `engines` lists all {len(self.engines)}.")
        return self.core

    @property
    def state(self) -> list[torch.Tensor]:
        """The tensors that the model carries from call to call, in the order of `signature.state`.

        State that only `variants` use comes after it.
        """
        return [tensor for tensor in self._buffers.values() if tensor is not None]

    @property
    def input_specs(self) -> dict[str, InputTensorSpec]:
        """The dtype and allowed shapes of each input tensor, keyed by its access path, such as `extra['bias']`."""
        core, signature = self.core, self.signature
        if isinstance(core, TRTModule):
            ranges = zip(*core.profiles, strict=True)
            specs = [InputTensorSpec.from_ranges(*pair) for pair in zip(ranges, core.input_dtypes, strict=True)]
        else:
            specs = list(core.inputs.values())
        for index, dtype in signature.cast_inputs:
            specs[index] = specs[index]._replace(dtype=dtype)
        for index, dtype in signature.complex_inputs:
            spec = specs[index]
            unpaired = [(low[:-1], opt[:-1], high[:-1]) for low, opt, high in spec.shape_ranges]
            specs[index] = InputTensorSpec(spec.shape[:-1], dtype, shape_ranges=unpaired)
        named = zip(signature.parameters.paths, specs, strict=False)  # The state comes after them.
        return {path: spec._replace(device=core.device) for path, spec in named}

    def summary(self) -> str:
        """Returns a text summary of each engine's inputs and outputs, the fallbacks and the verification result."""
        lines = []
        for number, module in enumerate([self, *self.variants], 1):
            lines += [f"Trace {number}, for {describe_call(module.signature.parameters)}"] * bool(self.variants)
            lines += _trace_lines(module)
        device = self.core.device
        place = "in the reference evaluator, not on a GPU" if device.type == "cpu" else f"on {device}"
        if self.verified_error is None:  # An archive stores an infinite error, which `compare` may accept, as None.
            return "\n".join([*lines, f"Verified {place}." if self.verification_notes else "Not verified."])
        return "\n".join([*lines, f"Verified {place}: within {self.verified_error:.1e} of eager, relative to scale."])

    def run_flat(
        self, tensors: Sequence[torch.Tensor], state: Sequence[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        """Runs the example's trace on flat tensors, and returns flat outputs. Inputs and state are not mutated.

        `state` replaces the module's own for this call.
        """
        inputs = [*tensors, *(self.state[: len(self.signature.state)] if state is None else state)]
        inputs = [x.clone() if index in self.signature.in_place else x for index, x in enumerate(inputs)]
        outputs = self.signature.call(self._call_core, inputs)
        self.signature.move_outputs(outputs, len(outputs), inputs, self.core.device)
        return outputs

    def run_core(self, *inputs: torch.Tensor) -> Any:
        """Calls `core` as `signature` describes it: KV caches are updated in place, and no checks are read."""
        return call_in_place(self.core, *inputs)

    def _call_core(self, *inputs: torch.Tensor) -> Any:
        """Like `run_core`, for inputs on any device."""
        core: Any = self._modules["core"]
        device = core.device
        moved = [tensor.to(device) if _must_move(tensor, device) else tensor for tensor in inputs]
        if type(core) is TRTModule and not (has_hooks(core) or has_global_hooks()):
            return core.session.run(moved)
        return call_in_place(core, *moved)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model. Raises InputError if the arguments' structure, dtypes or shapes are not supported."""
        modules = self._modules
        if len(modules) == 1:
            return self.call_trace(args, kwargs)
        with self.fixed_weights():
            if "_variants" in modules:
                return self._variants.dispatch(self, args, kwargs)
            return self.call_trace(args, kwargs)

    def call_trace(self, args: Sequence[Any], kwargs: Any, state: Sequence[torch.Tensor] | None = None) -> Any:
        """Runs this module's own trace and no variant, on `state` or on its own."""
        core: Any = self._modules["core"]
        signature = self.signature
        parameters = signature.parameters
        # Fast path: skip the TRTModule's `__call__`, and every step that the signature doesn't need.
        is_direct = signature.is_direct
        is_simple = is_direct or (signature.only_writes and not has_global_hooks())
        if is_simple and type(core) is TRTModule and not has_hooks(core):
            given = args if len(args) == parameters.bare_count and not kwargs else parameters.flatten(args, kwargs)
            if not is_direct:
                given = [*given, *(self._buffers.values() if state is None else state)]
            try:
                outputs = core.session.run(given)
            except InputError:
                pass  # The slow path moves tensors to the engine's device, and uses the model's names in errors.
            else:
                return signature.pack(outputs) if is_direct else signature.finish_writes(given, outputs)
        inputs, objects = parameters.flatten(args, kwargs), signature.check_call(args, kwargs)
        inputs += self.state if state is None else state
        if signature.in_place:
            signature.refuse_shared_memory(inputs)
        outputs = signature.call(self._call_core, inputs)
        # New values are copied straight from the engine's device into the tensors that the model writes to.
        signature.move_outputs(outputs, len(outputs) - len(signature.writes), inputs, core.device)
        return signature.finish(inputs, outputs, objects)

    def _apply(self, fn: Conversion, recurse: bool = True) -> "LoweredModule":
        """Implements `to`. The state and a split model's constants keep the dtypes that the engines expect."""
        super()._apply(without_casts(fn), recurse)  # type: ignore[no-untyped-call]
        self._set_state(self.state)
        self._share_weights()
        return self


def _is_marked(signature: Signature | None) -> bool:
    """Whether a state dict has the `_IN_PLACE_KEY`. A model that is lowered in parts has no signature of its own."""
    return signature is not None and bool(signature.in_place or signature.repeats or signature.capacity_checks)


def _merged(lists: Iterable[list[Any]]) -> list[Any]:
    return list({str(each): each for nodes in lists for each in nodes}.values())


def _compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    is_filled = flat.numel() > 0 and bool((flat == flat[0]).all())  # For example, an empty KV cache.
    return (flat[0] if is_filled else tensor.detach()).to("cpu", copy=True)


def _must_move(tensor: object, device: torch.device) -> bool:
    """Whether to copy `tensor` to `device`. One that can't be copied, such as a meta tensor, is rejected later."""
    return isinstance(tensor, torch.Tensor) and tensor.device != device and (tensor.is_cpu or tensor.is_cuda)


def _trace_lines(module: LoweredModule) -> list[str]:
    if isinstance(module.core, TRTModule):
        lines = _summary_lines(module.core, module.signature.engine_output_paths)
    else:
        engines = [(name, part) for name, part in module.core.named_children() if isinstance(part, TRTModule)]
        lines = [line for name, engine in engines for line in (name, *_summary_lines(engine))]
        lines.append(f"{len(module.kept_in_torch)} node(s) fall back to PyTorch; kept_in_torch says why.")
    if module.signature.complex_inputs or module.signature.complex_outputs:
        lines.append("The engine holds complex tensors as real ones, with a last axis for the two parts.")
    if module.kept_in_fp32:
        lines.append(f"{len(module.kept_in_fp32)} node(s) stay in float32; kept_in_fp32 says why.")
    return [*lines, *module.verification_notes]


def _summary_lines(engine: TRTModule, output_paths: Sequence[str] = ()) -> list[str]:
    lines = []
    for index, (name, dtype) in enumerate(zip(engine.input_names, engine.input_dtypes, strict=True)):
        shapes = " or ".join(format_range(profile[index]) for profile in engine.profiles)
        lines += [f"  in   {name}: {torch_name(dtype)} {shapes}"] * (name not in engine.weights)
    if engine.weights:
        size = sum(tensor.nbytes for tensor in engine.weights.values())
        lines.append(f"  in   {len(engine.weights)} tensor(s) of mutable weights, {size / 1e6:.1f} MB")
    for index, output in enumerate(engine.session.bindings.outputs):
        path = f", {output_paths[index]}" if output_paths else ""
        lines.append(f"  out  {output.name}: {torch_name(output.dtype)} {list(output.shape)}{path}")
    return lines


def format_range(bounds: ShapeRange) -> str:
    sizes = (f"{low}" if low == high else f"{low}..{high}" for low, _, high in zip(*bounds, strict=True))
    return f"[{', '.join(sizes)}]"
