# The op service, and a shape service of its own so that neither can slow the other.
# Their settings are in opwire.env, and their files in secrets/. docs/deployment.md has the steps.
name: opwire

x-service: &service
  build:
    context: ..
    dockerfile: docker/Dockerfile
  env_file: [opwire.env]
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  stop_grace_period: 30s
  logging:
    driver: json-file
    options: {max-size: 50m}

services:
  ops:
    <<: *service
    image: ${OPWIRE_IMAGE:-opwire}
    environment:
      OPWIRE_SERVICES: op
    mem_limit: ${OPS_MEMORY:-8g}
    ports: ["${OPS_ADDRESS:-127.0.0.1:50051}:50051"]
    volumes:
      # The folder and not its files, so that an editor's new copy shows in the container.
      - ./secrets:/secrets:ro
      - kernels:/var/cache/opwire

  shapes:
    <<: *service
    image: ${OPWIRE_IMAGE:-opwire:shapes} # Two builds of one tag can collide.
    environment:
      OPWIRE_SERVICES: shape
    mem_limit: ${SHAPES_MEMORY:-4g}
    ports: ["${SHAPES_ADDRESS:-127.0.0.1:50052}:50051"]
    volumes:
      - ./secrets:/secrets:ro

volumes:
  kernels:
