# From the repository's root: docker build --file docker/vllm.Dockerfile --tag triton-ssd:vllm .
#
# The base is vLLM's own image, since NVIDIA's Triton images have other releases of vLLM. What this file assumes of it was
# read in `vllm-0.36.0.tar.gz` on PyPI (docker/Dockerfile and .buildkite/), and not in the image:
# - It is Ubuntu 24.04 with CUDA 13.2.1, and has vLLM in /usr/bin/python3.14.
# - It has curl, gcc, nvcc, ninja, Python's headers and FlashInfer's kernels, which the engine may not download.
# - It runs `vllm serve` as root, names no cache folder, and leaves usage reports on.
# - Its LD_LIBRARY_PATH has CUDA 13.2, but the draft's torch finds its own libraries first, by its RPATH.
FROM vllm/vllm-openai:v0.36.0

# The base runs vLLM on Python 3.14, which the bundled Triton server cannot embed. We take Ubuntu's own 3.12, with its
# shared library, and with the headers that the draft's kernel compiler needs. Ubuntu gives id 1000 to a user of its own.
# Ubuntu drops old versions from its archive, so a pinned one would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && if id ubuntu; then userdel ubuntu; fi \
    && useradd --uid 1000 --user-group --home-dir /cache triton-server \
    && install --directory --owner=triton-server --group=triton-server /cache /opt/venv

USER 1000:1000
# Models, compiled kernels and logs all land in /cache. Only torch.compile would keep its files in a temporary folder.
ENV HOME=/cache XDG_CACHE_HOME=/cache XDG_STATE_HOME=/cache TORCHINDUCTOR_CACHE_DIR=/cache/torchinductor
ENV PATH=/opt/venv/bin:$PATH TRITON_SSD_VLLM_PYTHON=/usr/bin/python3.14
# The engine turns vLLM's usage reports off by itself. This is for whoever runs `vllm` by hand.
ENV VLLM_NO_USAGE_STATS=1
WORKDIR /cache

# The draft gets the torch of the cuda image. The base's uv would apply vLLM's UV_OVERRIDE of NCCL and cuBLAS to it.
RUN python3.12 -m venv /opt/venv && pip install --no-cache-dir torch==2.13.0
COPY --chown=1000:1000 . /opt/triton-ssd
# The last two commands fail if the base is not what this file assumes. Our own package has no version to pin.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir /opt/triton-ssd \
    && python3 -P -m triton_ssd.engines.vllm.rehearsal && python3 -P -m triton_ssd.doctor.vllm_image
COPY docker/settings /settings

EXPOSE 8000 8001 8002 9000
# The first start downloads the models, and vLLM compiles the target.
HEALTHCHECK --interval=10s --start-period=2h CMD ["curl", "-fsS", "--noproxy", "*", "http://127.0.0.1:9000/health"]
ENTRYPOINT ["triton-ssd"]
CMD ["serve", "--host", "0.0.0.0"]
