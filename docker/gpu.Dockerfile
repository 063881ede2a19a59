# From the repository's root: docker build --file docker/gpu.Dockerfile --tag triton-ssd:gpu .
FROM nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3

COPY . /opt/triton-ssd
COPY docker/settings /settings
# The script ends by importing TensorRT-LLM, which links to the driver. A build has only the base image's own copy.
# That image has the user triton-server, with id 1000 and no home.
RUN LD_LIBRARY_PATH="$LD_LIBRARY_PATH:$_CUDA_COMPAT_PATH/lib.real" /opt/triton-ssd/docker/install-beside-trtllm \
    && usermod --home /cache triton-server \
    && install --directory --owner=triton-server --group=triton-server /cache

USER 1000:1000
# Models, compiled kernels and logs all land in /cache.
ENV HOME=/cache XDG_CACHE_HOME=/cache XDG_STATE_HOME=/cache
WORKDIR /cache

EXPOSE 8000 8001 8002 9000
# The first start downloads the models.
HEALTHCHECK --interval=10s --start-period=2h CMD ["curl", "-fsS", "--noproxy", "*", "http://127.0.0.1:9000/health"]
# NVIDIA's script checks the driver and shows the image's licence, and then becomes our command.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "triton-ssd"]
CMD ["serve", "--host", "0.0.0.0"]
