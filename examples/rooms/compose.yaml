#   docker compose up    and open http://localhost:8080
#
# The containers share one loopback interface, so only the dashboard can be reached from outside them.

x-cofit: &cofit
  image: cofit-rooms
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]

services:
  broker:
    <<: *cofit
    build: ../..
    command: broker /rooms/network.toml --host 0.0.0.0 --open-reads
    ports: ["127.0.0.1:${COFIT_PORT:-8080}:8080"]
    volumes: ["./network.toml:/rooms/network.toml:ro", "broker:/state"]

  mosquitto:
    image: eclipse-mosquitto:2
    restart: unless-stopped
    network_mode: service:broker
    working_dir: /mosquitto/data
    volumes: ["./mosquitto.conf:/mosquitto/config/mosquitto.conf:ro", "mosquitto:/mosquitto/data"]

  agents:
    <<: *cofit
    network_mode: service:broker
    depends_on: [mosquitto]
    volumes: ["./network.toml:/rooms/network.toml:ro", "agents:/state"]
    healthcheck:
      test: test -e /state/agents/room-40/alive
      interval: 5s
      start_period: 120s
    command: >-
      agent --config /rooms/network.toml
      --name=room-01 --name=room-02 --name=room-03 --name=room-04 --name=room-05 --name=room-06 --name=room-07
      --name=room-08 --name=room-09 --name=room-10 --name=room-11 --name=room-12 --name=room-13 --name=room-14
      --name=room-15 --name=room-16 --name=room-17 --name=room-18 --name=room-19 --name=room-20 --name=room-21
      --name=room-22 --name=room-23 --name=room-24 --name=room-25 --name=room-26 --name=room-27 --name=room-28
      --name=room-29 --name=room-30 --name=room-31 --name=room-32 --name=room-33 --name=room-34 --name=room-35
      --name=room-36 --name=room-37 --name=room-38 --name=room-39 --name=room-40

  building:
    <<: *cofit
    restart: "no"
    network_mode: service:broker
    depends_on:
      agents: {condition: service_healthy}
    entrypoint: python /rooms/building.py
    volumes: ["./building.py:/rooms/building.py:ro"]

volumes:
  broker:
  mosquitto:
  agents:
