"""The HTTP server that `serve` runs beside Triton, on the OpenAI port."""
