"""Our own decoder for the Llama family."""
