# For GPUs without TensorRT-LLM, whose Transformers is too old for Qwen3.5 and other recent models.
# From the repository's root: docker build --file docker/cuda.Dockerfile --tag triton-ssd:cuda .
FROM debian:12-slim

# PyTorch's kernel compiler needs gcc, with the headers of C and of Python.
# Debian drops old versions from its archive, so a pinned one would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --home-dir /cache triton-server \
    && install --directory --owner=triton-server --group=triton-server /cache /opt/venv

USER 1000:1000
# Models, compiled kernels and logs all land in /cache.
ENV HOME=/cache XDG_CACHE_HOME=/cache XDG_STATE_HOME=/cache PATH=/opt/venv/bin:$PATH
WORKDIR /cache

# PyPI's torch brings CUDA's libraries, and the NVIDIA Container Toolkit mounts the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN python3 -m venv /opt/venv && pip install --no-cache-dir torch==2.13.0
COPY --chown=1000:1000 . /opt/triton-ssd
# Our own package has no version to pin.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir /opt/triton-ssd
COPY docker/settings /settings

EXPOSE 8000 8001 8002 9000
# The first start downloads the models.
HEALTHCHECK --interval=10s --start-period=2h CMD ["curl", "-fsS", "--noproxy", "*", "http://127.0.0.1:9000/health"]
ENTRYPOINT ["triton-ssd"]
CMD ["serve", "--host", "0.0.0.0"]
