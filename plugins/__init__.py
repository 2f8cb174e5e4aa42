"""The home of TensorRT plugins. None ships: every converter uses native layers."""
