"""The OpenAI endpoint: a thin layer over the client, which `serve` runs beside Triton."""
