"""What the server's processes share, whichever of them starts the others.

shared_status   how the models are doing, and what `serve` asks of them
log_lines       marks our lines in the log that all of them write to
guard           ends a group of processes when their owner goes, and `exits` tells how one has ended
variables       the user's own environment, for a program that a model starts
cgroups         the limits that a container sets
"""
