# Three servers, and two racks of two agents. From the top of the repository:
#   docker compose -f deploy/docker/compose.yaml up --build -d
#   docker compose -f deploy/docker/compose.yaml exec console berth run -N4 --ssd 1G uname -n
x-member: &member
  image: ${BERTH_IMAGE:-berth}
  init: true
  restart: on-failure
  depends_on: [console]

x-server: &server
  <<: *member
  command: server
  environment:
    BERTH_FOUNDER: server1
    BERTH_INVENTORY: /inventory.toml
    BERTH__HTTP__LISTEN: 0.0.0.0:8443
    BERTH__HTTP__SELF_SIGNED: "true"

x-agent: &agent
  <<: *member
  command: agent --ssd-dir /ssd
  environment:
    # They share one machine, which may have less than the inventory gives each.
    BERTH__NODES__CHECK_HARDWARE: "false"

services:
  console:
    <<: *member
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      args: [BUILD_IMAGE, BASE_IMAGE, BINARY]
    depends_on: []
    hostname: console
    command: console node[0-3]
    volumes: [console:/var/lib/berth, server-token:/tokens/server, agent-token:/tokens/agent]

  server1:
    <<: *server
    hostname: server1
    ports: ["127.0.0.1:${BERTH_PORT-8443}:8443"]
    volumes: [server1:/var/lib/berth, server-token:/tokens/server:ro, console:/console, ./inventory.toml:/inventory.toml:ro]
  server2:
    <<: *server
    hostname: server2
    volumes: [server2:/var/lib/berth, server-token:/tokens/server:ro]
  server3:
    <<: *server
    hostname: server3
    volumes: [server3:/var/lib/berth, server-token:/tokens/server:ro]

  node0:
    <<: *agent
    hostname: node0
    volumes: [node0:/var/lib/berth, agent-token:/tokens/agent:ro, rack0-ssd:/ssd]
  node1:
    <<: *agent
    hostname: node1
    volumes: [node1:/var/lib/berth, agent-token:/tokens/agent:ro, rack0-ssd:/ssd]
  node2:
    <<: *agent
    hostname: node2
    volumes: [node2:/var/lib/berth, agent-token:/tokens/agent:ro, rack1-ssd:/ssd]
  node3:
    <<: *agent
    hostname: node3
    volumes: [node3:/var/lib/berth, agent-token:/tokens/agent:ro, rack1-ssd:/ssd]

volumes:
  console:
  server-token:
  agent-token:
  server1:
  server2:
  server3:
  node0:
  node1:
  node2:
  node3:
  rack0-ssd:
  rack1-ssd:
