"""Model files: finding them, fetching them and reading their descriptions."""
