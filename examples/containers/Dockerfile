# The daemon, tensorctl and the Python package. From the root of a checkout:
#
#   docker build -f examples/containers/Dockerfile -t tensord:local .

FROM debian:12-slim AS build
WORKDIR /src
COPY scripts/install-packages scripts/
RUN scripts/install-packages python3-venv python3-dev
COPY . .
RUN python3 -m venv /opt/tensord && /opt/tensord/bin/pip install --no-cache-dir .

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
      python3 libprotobuf-lite32 libspdlog1.10 libsqlite3-0 libtomlplusplus3 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 7400 -g 7400 /run/tensord
COPY --from=build /opt/tensord /opt/tensord
COPY examples/containers/tensord.toml /etc/tensord/tensord.toml
ENV PATH=/opt/tensord/bin:$PATH
ENV TENSORD_SOCKET=/run/tensord/tensord.sock
USER 7400:7400
HEALTHCHECK CMD ["tensorctl", "status"]
CMD ["tensord", "--config", "/etc/tensord/tensord.toml"]
