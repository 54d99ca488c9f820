# The CPU image:   docker build -t tensorserve .
# The CUDA image:  docker build -t tensorserve:cuda --target cuda .

# Any Debian-like image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.11-slim-bookworm

# hadolint ignore=DL3006
FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_COMPILE=1
WORKDIR /src
COPY docker/requirements.txt ./
RUN python3 -m venv /opt/tensorserve && /opt/tensorserve/bin/pip install -r requirements.txt
COPY pyproject.toml setup.py README.md ./
COPY app app
COPY kernels kernels
COPY models models
RUN /opt/tensorserve/bin/pip install --no-deps .

FROM build AS build-cpu
# Two wheels carry 50 MB that Python never loads: a library for C programs, and C++ sources.
RUN /opt/tensorserve/bin/pip uninstall -y pip setuptools \
    && rm -f /opt/tensorserve/lib/python*/site-packages/onnxruntime/capi/libonnxruntime.so.* \
        /opt/tensorserve/lib/python*/site-packages/simdjson/*.cpp \
        /opt/tensorserve/lib/python*/site-packages/simdjson/*.h

FROM build AS build-cuda
COPY docker/requirements-cuda.txt ./
# The two wheels own the same files, so the CPU one has to go first.
RUN /opt/tensorserve/bin/pip uninstall -y onnxruntime \
    && /opt/tensorserve/bin/pip install -c requirements.txt -r requirements-cuda.txt

# hadolint ignore=DL3006
FROM ${BASE} AS runtime
RUN useradd --uid 10001 --no-create-home tensorserve && install -d -o tensorserve /models
ENV PATH=/opt/tensorserve/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    TENSORSERVE_HOST=0.0.0.0 \
    TENSORSERVE_GRPC_PORT=8001 \
    TENSORSERVE_MODEL_REPOSITORY=/models
COPY docker/healthcheck.py /opt/healthcheck.py
USER 10001
# /tmp holds downloads and the workers' copies of models. A volume is on disk, and stays writable
# under a read-only root.
VOLUME ["/models", "/tmp"]
EXPOSE 8000 8001
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["tensorserve"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/tensorserve /opt/tensorserve
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TENSORSERVE_DEVICE=cuda
CMD ["serve", "--device", "cuda"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/tensorserve /opt/tensorserve
CMD ["serve"]
