"""Settings, the model repository and the server process."""
