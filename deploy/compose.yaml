# slotmux before an existing cluster:
#
#   SLOTMUX_SEED=10.0.0.5:6379 SLOTMUX_CLIENTS_PASSWORD=secret docker compose -f deploy/compose.yaml up
#
# Other services of this file reach it as redis://:secret@slotmux:6379, and the host on 127.0.0.1.
name: slotmux

services:
  slotmux:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      SLOTMUX_SEED: ${SLOTMUX_SEED:?name any node of the cluster, as host:port or a redis URL}
      # To a container every client is another host, which protected mode refuses without this.
      SLOTMUX_CLIENTS_PASSWORD: ${SLOTMUX_CLIENTS_PASSWORD:?choose the password that clients give}
    ports:
      - 127.0.0.1:6379:6379
      # The host's requests do not come from the container's loopback, so they get probes and
      # metrics only. SLOTMUX_ADMIN_REMOTE=all in `environment` adds the status page and key names,
      # for other containers too.
      - 127.0.0.1:9379:9379
    restart: unless-stopped
    stop_grace_period: 15s  # longer than `drain`
    ulimits:
      nofile: 65536
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
