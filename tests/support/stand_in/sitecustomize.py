"""With this folder on its PYTHONPATH, a command and all that it starts see four GPUs."""

from triton_ssd.config import memory
from triton_ssd.engines.planning import devices

devices._count_gpus = lambda: 4
memory.free_gpu_memory = lambda gpus: [2_500_000_000] * len(gpus)
