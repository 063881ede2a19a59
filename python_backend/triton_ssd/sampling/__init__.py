"""From logits to tokens: sampling settings, and the two acceptance rules."""
