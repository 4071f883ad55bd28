# For a host with an NVIDIA driver and the NVIDIA Container Toolkit. torch's wheel brings the CUDA libraries.
FROM python:3.11-slim

# Triton compiles a small C launcher at run time, against the Python headers that this image has.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# The release that the GPU path is tested with. It is several GB, so it gets a layer that outlasts our edits.
ARG TORCH_VERSION=2.11.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}"

COPY . /src
RUN pip install --no-cache-dir /src

RUN useradd --create-home --uid 1000 minisgl && install -d -o minisgl -g minisgl /cache
USER minisgl
WORKDIR /home/minisgl
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
EXPOSE 1919

# As process 1, Python would ignore a SIGTERM that came before its handlers, as during a download.
ENTRYPOINT ["tini", "--", "minisgl", "--host", "0.0.0.0"]
CMD ["--help"]
