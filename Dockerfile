# For a host with an NVIDIA driver for CUDA 13 and the NVIDIA Container Toolkit. Only the extras need this image's nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Triton compiles a small C launcher at run time, against the Python headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/minisgl
ENV PATH=/opt/minisgl/bin:$PATH

# The release that the GPU path is tested with. It is several GB, so it gets a layer that outlasts our edits.
ARG TORCH_VERSION=2.11.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}"

# kimi and mistral bring those families' tokenizers.
ARG EXTRAS=check,flashinfer,kimi,mistral,modelscope
COPY . /src
# flash-attn builds against the installed torch, so the build tools must be installed beside it.
RUN pip install --no-cache-dir hatchling ninja psutil wheel \
    && pip install --no-cache-dir --no-build-isolation "/src[${EXTRAS}]"

RUN install -d -o 1000 -g 1000 /cache
USER 1000:1000
WORKDIR /cache
# The hubs, Triton, FlashInfer and Numba (which can't write beside the package) all cache under the home folder.
ENV HOME=/cache
VOLUME /cache
EXPOSE 1919

# As process 1, Python would ignore a SIGTERM that came before its handlers, as during a download.
ENTRYPOINT ["tini", "--", "minisgl", "--host", "0.0.0.0"]
CMD ["--help"]
