"""Starts Triton where only this process can reach it, watches it, and stops it. Start with `server.py`."""
