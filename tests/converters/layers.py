from fx2trt import trt


def layers_of(network, kind):
    """The layers of one LayerType, in a network of the `networks` fixture."""
    definition = network.definition
    layers = (definition.get_layer(index) for index in range(definition.num_layers))
    return [layer for layer in layers if trt.ILayer.type.fget(layer) == kind]
