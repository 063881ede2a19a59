"""The variables of vLLM's processes: the user's own, without Triton's, and with those that keep vLLM to this host."""

import os
from pathlib import Path

from triton_ssd.engines.external.support import visible_devices
from triton_ssd.processes.variables import users_variables

_FIXED = {
    # No reports, and no downloads. All of a model's files are on disk by now.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "NO",  # A config can name a repository of kernels, which Transformers would fetch and run.
    "FLASHINFER_NO_DOWNLOAD": "1",
    # vLLM calls NVIDIA's server to see whether it could download kernels. With this, it takes those that it has.
    "FLASHINFER_CUBINS_REPOSITORY": "file:///nonexistent/",
    # Every listener is on loopback. The ranks meet through a file, and their queues use Unix sockets in TMPDIR.
    "VLLM_HOST_IP": "127.0.0.1",  # Without it, vLLM finds its own address by a socket towards a public one.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",  # GPUs of one host still talk over NVLink, PCIe or shared memory.
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",  # a port on which any user can ask about the job
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "=lo",
    # vLLM starts `python -m`, which would import from the current folder. That may be a checkpoint's.
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",  # so that a process that is killed has had its last words logged
}
# A variable is dropped if its name begins with one of these.
_DROPPED = (
    *("TRITON_SSD_", "PYTHONPATH", "PYTHONHOME"),  # Ours, such as the API key, and those of our interpreter.
    *("OTEL_", "NCCL_COMM_ID", "VLLM_USE_MODELSCOPE"),  # They lead to other hosts.
    *("VLLM_PORT", "VLLM_RPC_BASE_PATH"),  # Kubernetes sets the first, for a service named vllm, and vLLM refuses it.
    *("VLLM_DP_", "VLLM_ELASTIC_EP_"),  # They make it one rank of a larger job.
    *("VLLM_MODEL_REDIRECT_PATH", "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"),  # They change the model.
    "VLLM_RAISE_ON_LOGIT_NANS",  # One request's NaN would end all the others.
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD",  # It lets a pickle run code.
)


def environment(python: Path, gpus: tuple[int, ...], temporary_folder: str) -> dict[str, str]:
    kept = {name: value for name, value in users_variables().items() if not name.startswith(_DROPPED)}
    ours = {
        "PATH": os.pathsep.join([str(python.parent), kept.get("PATH", os.defpath)]),  # It builds with its own ninja.
        "CUDA_VISIBLE_DEVICES": visible_devices(gpus),
        "TMPDIR": temporary_folder,
    }
    return kept | _FIXED | ours
