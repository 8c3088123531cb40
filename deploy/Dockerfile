# From the root of the checkout: docker build -f deploy/Dockerfile -t dask-sbc:local .
FROM python:3.11-slim-bookworm AS build
COPY pyproject.toml README.md /source/
COPY dask_sbc /source/dask_sbc
RUN python -m venv /opt/dask-sbc && /opt/dask-sbc/bin/pip install --no-cache-dir "/source[s3]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home sbc
COPY --from=build /opt/dask-sbc /opt/dask-sbc
COPY deploy/dask.yaml /etc/dask-sbc/dask.yaml
COPY deploy/nightly /opt/dask-sbc/bin/dask-sbc-nightly
# Only /tmp need be writable.
ENV PATH=/opt/dask-sbc/bin:$PATH \
    DASK_CONFIG=/etc/dask-sbc/dask.yaml \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba
USER 10001:10001
WORKDIR /tmp
# As with Ctrl-C, a run then commits what it has done and completes its record.
STOPSIGNAL SIGINT
CMD ["dask-sbc", "--help"]
