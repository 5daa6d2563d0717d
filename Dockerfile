# docker build --target server -t stereotax-server .
# docker build --target worker -t stereotax-worker .

# More packages for both images, such as s3fs for a store on S3. They are installed without
# the constraints, under which pip falls back to ancient releases.
ARG PACKAGES=""

FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 STEREOTAX_HOME=/data HF_HOME=/models
# A new volume takes the owner of the directory that it is mounted on.
RUN useradd --create-home --uid 10001 stereotax \
    && install -d -o stereotax -g stereotax -m 700 /data /models

FROM base AS server
ARG PACKAGES
RUN --mount=target=/source pip install -c /source/constraints.txt "/source[server]"
RUN [ -z "$PACKAGES" ] || pip install $PACKAGES
USER 10001
EXPOSE 8470
CMD ["stereotax", "server", "--host", "0.0.0.0"]

# torch's Linux wheels bring CUDA's libraries, and the NVIDIA Container Toolkit brings the driver.
FROM base AS worker
ARG PACKAGES
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Compiled code is cached here. Mount a volume on it, or every new container compiles again.
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
RUN install -d -o stereotax -g stereotax -m 700 /cache
VOLUME /cache
# torch.compile needs C and C++ compilers, and Python's headers, which the base image has.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && test -f /usr/local/include/python3.12/Python.h \
    && rm -rf /var/lib/apt/lists/*
# Alone first, so that a change to the source does not fetch it again.
RUN --mount=source=constraints.txt,target=/constraints.txt pip install -c /constraints.txt torch
RUN --mount=target=/source pip install -c /source/constraints.txt "/source[worker]"
RUN [ -z "$PACKAGES" ] || pip install $PACKAGES
USER 10001
CMD ["stereotax", "worker", "--help"]
