# From the repository's root: docker build --file docker/cpu.Dockerfile --tag triton-ssd:cpu .
FROM debian:12-slim

# Debian drops old versions from its archive, so a pinned one would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl libpython3.11 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --home-dir /cache triton-server \
    && install --directory --owner=triton-server --group=triton-server /cache /opt/venv

USER 1000:1000
# Models, compiled kernels and logs all land in /cache.
ENV HOME=/cache XDG_CACHE_HOME=/cache XDG_STATE_HOME=/cache PATH=/opt/venv/bin:$PATH
WORKDIR /cache

# PyPI's torch would bring 3 GB of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" torch==2.13.0+cpu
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
