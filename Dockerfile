# Any Debian 12 or later will do.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3-dev python3-venv \
    && python3 -m venv /opt/opwire
COPY . /src
RUN /opt/opwire/bin/pip install --no-cache-dir /src

FROM build AS build-gpu
# The CUDA libraries come as wheels. The driver is the host's.
RUN /opt/opwire/bin/pip install --no-cache-dir '/src[cuda]'

FROM python AS server
RUN useradd --uid 10001 --create-home opwire \
    && install --directory --owner opwire --group opwire --mode 700 /var/lib/opwire
# Every address of the container; who can reach it is decided where the port is published.
ENV PATH=/opt/opwire/bin:$PATH OPWIRE_HOST=0.0.0.0 OPWIRE_PORT=8470 OPWIRE_STATE_DIR=/var/lib/opwire
USER 10001
VOLUME /var/lib/opwire
EXPOSE 8470
HEALTHCHECK --interval=15s --timeout=5s --start-period=20s \
    CMD ["/opt/opwire/bin/python", "-m", "opwire_service.probe"]
ENTRYPOINT ["opwire"]
CMD ["serve"]

FROM server AS gpu
COPY --from=build-gpu /opt/opwire /opt/opwire
ENV OPWIRE_DEVICE=cuda:0 NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The last stage is the default target.
FROM server AS cpu
COPY --from=build /opt/opwire /opt/opwire
