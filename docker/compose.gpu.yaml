# docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up
services:
  moesaic:
    image: moesaic:0.1.0-cuda
    build:
      dockerfile: docker/Dockerfile.cuda
      args: {ARCHS: "${ARCHS:-9.0}"}
    command: serve ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct} --host 0.0.0.0 --device cuda ${ARGS:-}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
