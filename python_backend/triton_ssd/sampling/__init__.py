"""From logits to tokens: sampling settings, shared noise and acceptance."""
