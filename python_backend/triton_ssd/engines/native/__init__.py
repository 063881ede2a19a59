"""Our own decoder, for the families of `families.py`."""
