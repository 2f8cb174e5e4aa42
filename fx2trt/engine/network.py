"""Turns a graph of acc_ops into a TensorRT network, one node at a time."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fx2trt import backend
from fx2trt.backend import TRT_DTYPES, trt
from fx2trt.backend.log import LOGGER, LogCapture
from fx2trt.converters import Builder, invoke, support
from fx2trt.converters.support import MOST_REFUSALS_SHOWN, refusals, refuse
from fx2trt.core.default_device import cpu_by_default
from fx2trt.core.specs import InputTensorSpec, complex_as_real_spec
from fx2trt.engine.long_chains import nodes_to_materialize
from fx2trt.engine.recording import Recording
from fx2trt.errors import BuildError, UnsupportedError
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import attribute_of, name_of, outputs_of, with_values
from fx2trt.tracer.ir.origin import origin_of


def builder_gpu(device: torch.device | None) -> int:
    """Returns the index of the GPU to build on for `device`: the current one by default, or -1 if there is none."""
    if device is not None and device.index is not None and device.type == "cuda":
        return device.index
    return torch.cuda.current_device() if backend.has_gpu() else -1


class Network:
    """An INetworkDefinition, and the objects that must stay alive as long as it does."""

    def __init__(
        self, echo: int | None = None, device: torch.device | None = None, renames: Mapping[str, str] | None = None
    ) -> None:
        backend.require_builder()
        self.echo = echo
        self.renames = dict(renames or {})
        """The user's name for an input or an output, by its default name."""
        self.gpu = builder_gpu(device)
        """The index of the GPU that was current when the builder was created, which is the only one it builds for."""
        self._start()

    def _start(self) -> None:
        with torch.cuda.device(self.gpu), LogCapture(echo=self.echo) as log:
            try:
                self.builder = trt.Builder(LOGGER)
            except TypeError as error:  # How the bindings report a null builder.
                raise BuildError(f"{backend.describe()} can't start. {log.explanation()}") from error
        self.recording = Recording(self.builder)
        self.definition = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.net = Builder(self.definition)
        self.input_names: list[str] = []
        self.output_names: list[str] = []
        self._nodes: dict[str, fx.Node] = {}

    def restart(self) -> None:
        """Replaces the builder and the network with empty ones that have the same settings."""
        previous = self.recording
        self._start()
        previous.copy_settings(self.builder, self.definition)

    def convert(self, module: fx.GraphModule, specs: Sequence[InputTensorSpec]) -> list[InputTensorSpec]:
        """Adds the layers of `module`, whose flat inputs have `specs`, and returns the network's input specs."""
        refuse(refusals(module))
        specs = [complex_as_real_spec(spec) for spec in specs]
        self._add_graph(module, specs)
        if self.net.needs_workarounds():  # Layers can't be removed, so start again.
            self.restart()
            with self.net.workarounds():
                self._add_graph(module, specs)
        return specs

    def _add_graph(self, module: fx.GraphModule, specs: Sequence[InputTensorSpec]) -> None:
        values: dict[fx.Node, Any] = {}
        remaining_specs, materialized = iter(specs), nodes_to_materialize(module.graph)
        for node in module.graph.nodes:
            first_layer = self.definition.num_layers
            with LogCapture(echo=self.echo) as log, cpu_by_default():
                try:
                    if node.op == "placeholder":
                        values[node] = self._add_input(node, next(remaining_specs))
                    else:
                        values[node] = self._add(node, values)
                    if node in materialized:
                        values[node] = self.net.materialize(values[node])
                    self._label(node, first_layer)
                except UnsupportedError as error:
                    raise UnsupportedError(
                        f"{name_of(node)} can't be converted: {error}{origin_of(node).cite()}"
                    ) from error
                except Exception as error:
                    reason = str(error) if isinstance(error, BuildError) else f"{type(error).__name__}: {error}"
                    raise _failure(node, f"{reason} {log.explanation()}" if log.errors else reason) from error
            # For some mistakes TensorRT only logs an error, and goes on to build another network.
            if log.errors:
                raise _failure(node, log.explanation())

    def _add_input(self, node: fx.Node, spec: InputTensorSpec) -> Any:
        self.input_names.append(name := self._renamed(str(node.target)))
        corners = [tuple(shape) for triple in spec.shape_ranges for shape in triple] or [tuple(spec.shape)]
        shape = InputTensorSpec.from_ranges([(corner,) * 3 for corner in corners], spec.dtype).shape
        dtype = TRT_DTYPES[node.meta["val"].dtype]  # A pass may have replaced the spec's dtype.
        return self.net.wrap(self.net.layer(self.definition.add_input(name, dtype, shape)))

    def _add(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return self.net.constant(torch.as_tensor(attribute_of(node)))
        if node.op == "output":
            for output in outputs_of(node.graph):
                # A tensor can't be both an input and an output, or two outputs, so those are copied.
                # A uint8 tensor must be an input or an output itself, and so must a KV cache.
                tensor = values[output].trt
                is_direct = values[output].dtype == torch.uint8 or output.target is acc_ops.cache_update
                if not is_direct or tensor.is_network_input or tensor.is_network_output:
                    tensor = self.net.output(self.definition.add_identity(tensor)).trt
                tensor.name = self._renamed(f"output{len(self.output_names)}")
                self.output_names.append(tensor.name)
                self.definition.mark_output(tensor)
            return None
        converter = support.converter_for(node)
        assert converter is not None
        return invoke.call(converter, self.net, node, *with_values(support.arguments_of(node), values.__getitem__))

    def _renamed(self, name: str) -> str:
        return self.renames.get(name, name)

    def _label(self, node: fx.Node, first_layer: int) -> None:
        """Names the new layers after `node`, so that TensorRT's messages lead back to the model."""
        self._nodes[node.name] = node
        for index in range(first_layer, self.definition.num_layers):
            layer = self.definition.get_layer(index)
            if layer.name.startswith("(Unnamed"):
                layer.name = f"{node.name}#{index - first_layer}"
            layer.metadata = str(origin_of(node))

    def cite(self, message: str) -> str:
        """Returns the model's source lines for the layers that a TensorRT message names."""
        nodes = [self._nodes[name] for name in re.findall(r"(\w+)#\d", message) if name in self._nodes]
        return "".join(list(dict.fromkeys(origin_of(node).cite() for node in nodes))[:MOST_REFUSALS_SHOWN])


def _failure(node: fx.Node, reason: str) -> BuildError:
    return BuildError(f"Converting {name_of(node)} failed. {reason}{origin_of(node).cite()}")
