# Build it from the project's root: docker build -f examples/kubernetes/Dockerfile -t REGISTRY/embedckpt:VERSION .
FROM python:3.12-slim
# tensorstore uses the system's certificates.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY embedckpt /src/embedckpt
COPY cli /src/cli
RUN pip install --no-cache-dir "/src[dask]" && rm -rf /src && useradd --uid 1000 --create-home embedckpt
USER 1000
