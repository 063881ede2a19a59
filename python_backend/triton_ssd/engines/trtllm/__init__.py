"""Target and draft on the LLM API of TensorRT-LLM."""
