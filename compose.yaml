# Written by `cofit compose`. Put changes of your own in compose.override.yaml.
#
#   docker compose up    and open http://localhost:8080
#   docker compose scale agent-7=1    adds an agent, and so on up to agent-12

x-party: &party
  image: cofit-${COMPOSE_PROJECT_NAME}
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging: {driver: json-file, options: {max-size: 10m, max-file: "3"}}

x-environment: &environment
  COFIT_KEYS: /keys
  COFIT_BROKER: tcp://broker:5570
  COFIT_LOG_FORMAT:
  COFIT_LOG_LEVEL:

x-agent: &agent
  <<: *party
  environment: *environment
  depends_on:
    keys: {condition: service_completed_successfully}
    broker: {condition: service_started}
  healthcheck:
    # An agent touches this file while its loop runs.
    test: find /state/agents/*/alive -newermt '30 seconds ago' | grep -q .
    interval: 5s
    start_period: 60s

services:
  # Makes the keys that are missing, and ends. It is root only to hand each party its volume, and has no network.
  keys:
    <<: *party
    build: .
    restart: "no"
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    entrypoint: [sh, -c, 'cofit keys make /keys "$$@" && chown -R cofit: /keys/broker /keys/agents/*', keys]
    command: ["--", agent-1, agent-2, agent-3, agent-4, agent-5, agent-6, agent-7, agent-8, agent-9, agent-10, agent-11, agent-12]
    volumes:
      - broker-keys:/keys/broker
      - agent-1-keys:/keys/agents/agent-1
      - agent-2-keys:/keys/agents/agent-2
      - agent-3-keys:/keys/agents/agent-3
      - agent-4-keys:/keys/agents/agent-4
      - agent-5-keys:/keys/agents/agent-5
      - agent-6-keys:/keys/agents/agent-6
      - agent-7-keys:/keys/agents/agent-7
      - agent-8-keys:/keys/agents/agent-8
      - agent-9-keys:/keys/agents/agent-9
      - agent-10-keys:/keys/agents/agent-10
      - agent-11-keys:/keys/agents/agent-11
      - agent-12-keys:/keys/agents/agent-12

  broker:
    <<: *party
    command: [broker, "demo:", --bind, "tcp://0.0.0.0:5570", --host, "0.0.0.0", --open-reads]
    environment:
      <<: *environment
      COFIT_TOKEN:
    depends_on:
      keys: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=5)"]
      interval: 5s
      start_period: 60s
    ports: ["127.0.0.1:${COFIT_PORT:-8080}:8080"]
    volumes: ["broker-state:/state", "broker-keys:/keys:rw"]

  agent-1:
    <<: *agent
    command: [agent, --name, agent-1, --source, "demo:"]
    volumes: ["agent-1-state:/state", "agent-1-keys:/keys:ro"]

  agent-2:
    <<: *agent
    command: [agent, --name, agent-2, --source, "demo:"]
    volumes: ["agent-2-state:/state", "agent-2-keys:/keys:ro"]

  agent-3:
    <<: *agent
    command: [agent, --name, agent-3, --source, "demo:"]
    volumes: ["agent-3-state:/state", "agent-3-keys:/keys:ro"]

  agent-4:
    <<: *agent
    command: [agent, --name, agent-4, --source, "demo:"]
    volumes: ["agent-4-state:/state", "agent-4-keys:/keys:ro"]

  agent-5:
    <<: *agent
    command: [agent, --name, agent-5, --source, "demo:"]
    volumes: ["agent-5-state:/state", "agent-5-keys:/keys:ro"]

  agent-6:
    <<: *agent
    command: [agent, --name, agent-6, --source, "demo:"]
    volumes: ["agent-6-state:/state", "agent-6-keys:/keys:ro"]

  agent-7:
    <<: *agent
    scale: 0
    command: [agent, --name, agent-7, --source, "demo:"]
    volumes: ["agent-7-state:/state", "agent-7-keys:/keys:ro"]

  agent-8:
    <<: *agent
    scale: 0
    command: [agent, --name, agent-8, --source, "demo:"]
    volumes: ["agent-8-state:/state", "agent-8-keys:/keys:ro"]

  agent-9:
    <<: *agent
    scale: 0
    command: [agent, --name, agent-9, --source, "demo:"]
    volumes: ["agent-9-state:/state", "agent-9-keys:/keys:ro"]

  agent-10:
    <<: *agent
    scale: 0
    command: [agent, --name, agent-10, --source, "demo:"]
    volumes: ["agent-10-state:/state", "agent-10-keys:/keys:ro"]

  agent-11:
    <<: *agent
    scale: 0
    command: [agent, --name, agent-11, --source, "demo:"]
    volumes: ["agent-11-state:/state", "agent-11-keys:/keys:ro"]

  agent-12:
    <<: *agent
    scale: 0
    command: [agent, --name, agent-12, --source, "demo:"]
    volumes: ["agent-12-state:/state", "agent-12-keys:/keys:ro"]

volumes:
  broker-state:
  broker-keys:
  agent-1-state:
  agent-1-keys:
  agent-2-state:
  agent-2-keys:
  agent-3-state:
  agent-3-keys:
  agent-4-state:
  agent-4-keys:
  agent-5-state:
  agent-5-keys:
  agent-6-state:
  agent-6-keys:
  agent-7-state:
  agent-7-keys:
  agent-8-state:
  agent-8-keys:
  agent-9-state:
  agent-9-keys:
  agent-10-state:
  agent-10-keys:
  agent-11-state:
  agent-11-keys:
  agent-12-state:
  agent-12-keys:
