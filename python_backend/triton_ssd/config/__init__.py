"""Settings, the plans for both models that follow from them, and the model repository that carries them."""
