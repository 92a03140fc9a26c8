services:
  opwire:
    build: .
    restart: unless-stopped
    ports:
      # Loopback, unless OPWIRE_PUBLISH names another ADDRESS:PORT of the host.
      - "${OPWIRE_PUBLISH:-127.0.0.1:8470}:8470"
    environment:
      # Each is passed on if it is set.
      - OPWIRE_DEVICE
      - OPWIRE_LEASE
      - OPWIRE_MEMORY_LIMIT
      - OPWIRE_TOKEN
    # Longer than the server drains for.
    stop_grace_period: 30s
    volumes:
      - state:/var/lib/opwire
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  state:
