# `docker compose up` runs one server, `--profile gpu` one on a GPU, and `--profile pool` several
# behind HAProxy. All three use the same port and the same state.

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *confined
  build: .
  environment: &environment
    # Each is passed on if it is set.
    OPWIRE_DEVICE:
    OPWIRE_KEEP_UPLOADS:
    OPWIRE_LEASE:
    OPWIRE_MEMORY_LIMIT:
    OPWIRE_TOKEN:
  # Longer than the server drains for.
  stop_grace_period: 30s
  volumes:
    - state:/var/lib/opwire

x-ports: &ports
  # Loopback, unless OPWIRE_PUBLISH names another ADDRESS:PORT of the host.
  - "${OPWIRE_PUBLISH:-127.0.0.1:8470}:8470"

services:
  opwire:
    <<: *server
    # Runs when no profile is named, and leaves the port to the others when one is.
    profiles: [""]
    ports: *ports

  gpu:
    <<: *server
    profiles: [gpu]
    build: {context: ., target: gpu}
    ports: *ports
    environment:
      <<: *environment
      OPWIRE_DEVICE: cuda:0
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  node:
    <<: *server
    profiles: [pool]
    # Or each node would take most of the host's memory to be its own.
    mem_limit: ${OPWIRE_NODE_MEMORY:-4g}
    cpus: ${OPWIRE_NODE_CPUS:-0}

  proxy:
    <<: *confined
    profiles: [pool]
    image: docker.io/library/haproxy:2.6
    ports: *ports
    volumes:
      - ./deploy/haproxy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    environment:
      OPWIRE_POOL_NODES: node:8470
    # The image's own signal would wait for every WebSocket. Clients ride out a restart anyway.
    stop_signal: SIGTERM
    ulimits: {nofile: 65536}

volumes:
  state:
