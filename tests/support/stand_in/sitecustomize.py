"""With this folder on its PYTHONPATH, a command and all that it starts see four GPUs."""

from triton_ssd.engines import devices

devices._count_gpus = lambda: 4
