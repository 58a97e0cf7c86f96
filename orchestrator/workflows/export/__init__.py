"""`export`: a run as one ONNX file. Each module restates a step of prediction as a graph."""
