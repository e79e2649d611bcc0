# Two images. `gateway`, the default, has no torch; `replica` has its CPU build.

FROM python:3.15-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source \
    && cp /source/constraints.txt /wheel/

# The default torch for x86-64 Linux brings gigabytes of CUDA libraries. uv finds its CPU build.
FROM python:3.15-slim AS replica
ENV PYTHONUNBUFFERED=1
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --torch-backend cpu --constraint /wheel/constraints.txt \
        "$(echo /wheel/*.whl)[replica]" \
    && useradd --create-home --uid 10001 tidegate
USER 10001
EXPOSE 9000
CMD ["tidegate-replica", "--host", "0.0.0.0", "--port", "9000"]

FROM python:3.15-slim AS gateway
ENV PYTHONUNBUFFERED=1
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /wheel/constraints.txt \
        "$(echo /wheel/*.whl)[otel]" \
    && useradd --uid 10001 tidegate
USER 10001
EXPOSE 8080 8081
CMD ["tidegate", "serve", "--config", "/etc/tidegate/policy.yaml"]
