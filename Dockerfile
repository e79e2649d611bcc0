# Two images. `gateway`, the default, has no torch; `replica` has its CPU build.

FROM python:3.11-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source \
    && cp /source/constraints.txt /wheel/

# PyPI's torch for x86-64 Linux brings gigabytes of CUDA libraries. conda-forge has one without.
FROM mambaorg/micromamba:2 AS replica
USER root
ENV PATH=/opt/conda/bin:$PATH PYTHONUNBUFFERED=1
RUN micromamba install --yes --name base --channel conda-forge python=3.11 pip pytorch-cpu=2.13 \
    && micromamba clean --all --yes
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[replica]"
USER $MAMBA_USER
ENTRYPOINT []
EXPOSE 9000
CMD ["tidegate-replica", "--host", "0.0.0.0", "--port", "9000"]

FROM python:3.11-slim AS gateway
ENV PYTHONUNBUFFERED=1
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /wheel/constraints.txt /wheel/*.whl \
    && useradd --uid 10001 tidegate
USER 10001
EXPOSE 8080 8081
CMD ["tidegate", "serve", "--config", "/etc/tidegate/policy.yaml"]
