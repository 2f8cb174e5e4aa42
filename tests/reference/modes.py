"""Names the ground that a network stands on, and the ground that outside evidence has proven.

A mode is a layer type, alone or with one setting that changes its meaning: "SLICE mode=WRAP".
"""

import functools
from pathlib import Path

from fx2trt.reference.dtypes import STORAGE
from fx2trt.reference.layers.registry import axes_of
from fx2trt.reference.read import read_network

PROVEN_MODES = Path(__file__).with_name("proven_modes.txt")


def _class(value):
    """Types of one class share their arithmetic, and differ only in range and rounding."""
    if value.dtype in ("BOOL", "FP8", "FP4", "E8M0", "INT4"):
        return value.dtype.lower()
    return "float" if STORAGE[value.dtype].is_floating_point else "integer"


def _has(layer, index):
    return index < len(layer.inputs) and layer.inputs[index] is not None


def _set(layer, *names):
    return " ".join(f"{name}={layer.attributes.get(name)}" for name in names)


def _each(*names):
    return lambda layer: [_set(layer, name) for name in names]


def _typed(name):
    return lambda layer: [f"{_set(layer, name)} on {_class(layer.input())}"]


def _flags(**conditions):
    return [name for name, holds in conditions.items() if holds]


def _window(layer):
    before, after = layer["pre_padding"], layer["post_padding"]
    return [
        f"{len(before)}-D",
        _set(layer, "padding_mode"),
        *_flags(
            padded=any(before + after),
            asymmetric_padding=before != after,
            negative_padding=min(before + after) < 0,
            strided=max(layer["stride_nd"]) > 1,
            extra_batch_axes=len(layer.input().shape) != len(before) + 2,
        ),
    ]


def _convolution(layer):
    return _window(layer) + _flags(
        grouped=layer["num_groups"] > 1,
        dilated=max(layer["dilation_nd"]) > 1,
        tensor_kernel=_has(layer, 1),
        constant_kernel=not _has(layer, 1),
        tensor_bias=_has(layer, 2),
        constant_bias=not _has(layer, 2) and layer["bias"].numel(),
    )


def _pooling(layer):
    kind = _set(layer, "type")
    counting = [] if layer["type"] == "MAX" else [_set(layer, "average_count_excludes_padding")]
    if counting and layer["padding_mode"] == "EXPLICIT_ROUND_UP":
        counting = [f"{counting[0]} rounded_up"]
    return [f"{kind} {mode}" for mode in _window(layer) + counting]


def _resize(layer):
    mode = _set(layer, "resize_mode")
    details = [_set(layer, "coordinate_transformation"), _set(layer, "selector_for_single_pixel")]
    if layer["resize_mode"] == "NEAREST":
        details.append(_set(layer, "nearest_rounding"))
    elif layer["exclude_outside"]:
        details.append("exclude_outside")
    return [f"{mode} {detail}" for detail in details] + _flags(
        tensor_shape=_has(layer, 1), scales=layer["scales"], constant_shape=layer["shape"]
    )


def _slice(layer):
    strides = layer["stride"] or ()
    forms = _flags(
        tensor_start=_has(layer, 1),
        tensor_size=_has(layer, 2),
        tensor_stride=_has(layer, 3),
        fill_value=_has(layer, 4),
        default_fill=layer["mode"] == "FILL" and not _has(layer, 4),
        axes=_has(layer, 5) or layer["axes"],
        zero_stride=0 in strides,
        negative_stride=any(stride < 0 for stride in strides),
    )
    return [_set(layer, "mode"), *forms]


def _shuffle(layer):
    reshapes = _has(layer, 1) or layer["reshape_dims"] is not None
    first, second = (list(layer[name]) for name in ("first_transpose", "second_transpose"))
    first, second = first[: len(layer.input().shape)], second[: len(layer.output.shape)]
    zeros = [_set(layer, "zero_is_placeholder")] if reshapes else []
    return zeros + _flags(
        tensor_shape=_has(layer, 1),
        first_transpose=first != sorted(first),
        second_transpose=second != sorted(second),
    )


def _normalization(layer):
    rank, axes = len(layer.input().shape), axes_of(layer)
    if layer["num_groups"] > 1:
        kind = "group"
    else:
        kind = "trailing_axes" if axes == list(range(rank - len(axes), rank)) else "inner_axes"
    return [f"{'v2' if layer.attributes.get('is_v2') else 'v1'} {kind}"]


def _attention(layer):
    query, key, _, mask, lengths, quantize_scale = layer.inputs
    packed = "PACKED_NHD" in (layer["query_form"], layer["key_value_form"])
    return [
        _set(layer, "norm_op"),
        _set(layer, "causal_kind") + (" with_lengths" if lengths else ""),
        *([f"{_class(mask)} mask"] if mask else []),
        *_flags(grouped_queries=query.shape[1] != key.shape[1], packed=packed, quantized=quantize_scale),
    ]


def _fill(layer):
    forms = _flags(
        tensor_shape=_has(layer, 0),
        tensor_parameters=_has(layer, 1) or _has(layer, 2),
        several_axes=layer["operation"] == "LINSPACE" and len(layer.output.shape) > 1,
    )
    return [f"{_set(layer, 'operation')} of {_class(layer.output)}", *forms]


def _quantization(layer):
    narrow = layer.output if layer.kind == "QUANTIZE" else layer.input()
    scale = layer.input(1).shape
    granularity = "per_tensor" if set(scale) <= {1} else "per_channel" if len(scale) == 1 else "per_block"
    return [narrow.dtype, granularity]


def _cast(layer):
    return [f"{_class(layer.input())} to {_class(layer.output)}"]


_MODES = {
    "ACTIVATION": _typed("type"),
    "ATTENTION_INPUT": _attention,
    "CAST": _cast,
    "CONSTANT": lambda layer: [layer.output.dtype],
    "CONVOLUTION": _convolution,
    "CUMULATIVE": lambda layer: [*_typed("op")(layer), _set(layer, "exclusive", "reverse")],
    "DECONVOLUTION": _convolution,
    "DEQUANTIZE": _quantization,
    "EINSUM": lambda layer: _flags(ellipsis="..." in layer["equation"], implicit="->" not in layer["equation"]),
    "ELEMENTWISE": _typed("op"),
    "FILL": _fill,
    "GATHER": lambda layer: [_set(layer, "mode") + (" batched" if layer["num_elementwise_dims"] else "")],
    "GRID_SAMPLE": lambda layer: [
        f"{len(layer.input().shape)}-D {_set(layer, 'interpolation_mode')}",
        _set(layer, "interpolation_mode", "sample_mode", "align_corners"),
    ],
    "IDENTITY": lambda layer: _cast(layer) if layer.input().dtype != layer.output.dtype else [],
    "ITERATOR": lambda layer: [_set(layer, "reverse"), *_flags(inner_axis=layer["axis"])],
    "KV_CACHE_UPDATE": _each("cache_mode"),
    "LOOP_OUTPUT": lambda layer: [_set(layer, "kind"), *_flags(inner_axis=layer["axis"])],
    "MATRIX_MULTIPLY": _each("op0", "op1"),
    "NMS": _each("bounding_box_format"),
    "NON_ZERO": lambda layer: [f"indices={layer.output.dtype}"],
    "NORMALIZATION": _normalization,
    "POOLING": _pooling,
    "QUANTIZE": _quantization,
    "REDUCE": lambda layer: [*_typed("op")(layer), _set(layer, "keep_dims")],
    "RESIZE": _resize,
    "ROTARY_EMBEDDING": lambda layer: [
        _set(layer, "interleaved"),
        *_flags(partial=layer["rotary_embedding_dim"], positions=_has(layer, 3)),
    ],
    "SCALE": lambda layer: [_set(layer, "mode"), *_flags(power=layer["power"].numel())],
    "SCATTER": _each("mode"),
    "SHUFFLE": _shuffle,
    "SLICE": _slice,
    "SQUEEZE": lambda layer: _flags(without_axes=not _has(layer, 1)),
    "TOPK": lambda layer: [
        *_typed("op")(layer),
        f"indices={layer.outputs[1].dtype}",
        *_flags(tensor_k=_has(layer, 1)),
    ],
    "TRIP_LIMIT": _each("kind"),
    "UNARY": _typed("op"),
}


def _live_layers(graph):
    """The layers that an output or an assertion depends on. The others neither prove nor risk anything."""
    producers = {value: layer for layer in graph.layers for value in layer.outputs}
    pending = [producers.get(value) for value in graph.outputs.values()]
    pending += [layer for layer in graph.layers if layer.kind == "ASSERTION"]
    controls = [layer for layer in graph.layers if layer.kind in ("TRIP_LIMIT", "CONDITION")]
    live = set()
    while pending:
        layer = pending.pop()
        if layer is not None and layer not in live:
            live.add(layer)
            pending += [producers.get(value) for value in layer.inputs]
            pending += [control for control in controls if control.construct == layer.construct]
    return live


def modes_of(network):
    """The set of every layer type in `network`, and of every setting that changes a layer's meaning."""
    modes = set()
    for layer in _live_layers(read_network(network)):
        modes.add(layer.kind)
        if layer.kind in _MODES:
            modes.update(f"{layer.kind} {mode}" for mode in _MODES[layer.kind](layer))
    return modes


@functools.cache
def evidence():
    """Each proven mode with its strongest source. `test_conformance.py` holds the file against the cases."""
    lines = [line for line in PROVEN_MODES.read_text().splitlines() if not line.startswith("#")]
    return {mode: source for source, mode in (line.split(maxsplit=1) for line in lines)}


def proven_modes():
    """The set of the modes for which the evaluator agrees with a source outside this project."""
    return set(evidence())
