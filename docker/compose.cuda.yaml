# Gives the op service every GPU: docker compose -f compose.yaml -f compose.cuda.yaml up
services:
  ops:
    image: ${OPWIRE_CUDA_IMAGE:-opwire:cuda}
    build:
      args:
        EXTRA: cuda13
    environment:
      OPWIRE_DEVICES: cpu,cuda # So that a missing GPU stops the service.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
