"""Starts Triton where only this process can reach it, watches it, and stops it. Start with `server.py`.

runtime     finds the program, and `flags` divides the user's flags between it and the front door
process     Triton's process and those of its models, with `logs` for what they all print
supervisor  acts on what the `watchdog` notices, and drains the server
"""
