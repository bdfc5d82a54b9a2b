"""An ONNX export in int8: the rounding, the measurement of what it costs, the graph, and the check on data."""
