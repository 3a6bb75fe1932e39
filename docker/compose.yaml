# The op service, and a shape service of its own so that neither can slow the other.
# Put a token file in secrets/tokens first. docs/deployment.md has the steps.
name: opwire

x-service: &service
  image: ${OPWIRE_IMAGE:-opwire}
  build:
    context: ..
    dockerfile: docker/Dockerfile
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  stop_grace_period: 30s

x-environment: &environment
  OPWIRE_TOKEN_FILE: /secrets/tokens
  OPWIRE_ADMINS: ${OPWIRE_ADMINS:-}
  # Paths in the container, such as /secrets/cert.pem. Empty means no TLS.
  OPWIRE_TLS_CERT: ${OPWIRE_TLS_CERT:-}
  OPWIRE_TLS_KEY: ${OPWIRE_TLS_KEY:-}
  OPWIRE_METRICS_LISTEN: 0.0.0.0:9464 # For a Prometheus on this network. It is not published.
  OPWIRE_DRAIN_TIMEOUT: "25"

services:
  ops:
    <<: *service
    environment:
      <<: *environment
      OPWIRE_SERVICES: op
      OPWIRE_USER_MEMORY_LIMIT: ${OPWIRE_USER_MEMORY_LIMIT:-}
    mem_limit: ${OPS_MEMORY:-8g}
    ports: ["${OPS_ADDRESS:-127.0.0.1:50051}:50051"]
    volumes:
      # The folder and not the file, so that an editor's new copy shows in the container.
      - ./secrets:/secrets:ro
      - kernels:/var/cache/opwire

  shapes:
    <<: *service
    environment:
      <<: *environment
      OPWIRE_SERVICES: shape
    mem_limit: ${SHAPES_MEMORY:-4g}
    ports: ["${SHAPES_ADDRESS:-127.0.0.1:50052}:50051"]
    volumes:
      - ./secrets:/secrets:ro

volumes:
  kernels:
