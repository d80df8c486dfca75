# A whole cluster on one machine. docs/compose.md explains it.

x-closeranks: &closeranks
  build:
    context: .
    args:
      TORCH: ${CLOSERANKS_TORCH:-}
  init: true
  restart: unless-stopped

x-server: &server
  <<: *closeranks
  environment:
    # controlplane.compose adds the passwords.
    CLOSERANKS_DATABASE_URL: postgres://closeranks@postgres:5432/closeranks
    CLOSERANKS_REDIS_URL: redis://redis:6379/0
    CLOSERANKS_ALLOWED_HOSTS: localhost,127.0.0.1,web,${CLOSERANKS_NAME:-localhost}
    CLOSERANKS_WEBHOOK_URL: ${CLOSERANKS_WEBHOOK_URL:-}
  volumes:
    - home:/var/lib/closeranks
  networks: [default, database]
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

x-checked: &checked
  interval: 5s
  timeout: 15s
  retries: 3
  start_period: 2m

services:
  secrets:
    <<: *closeranks
    command: >-
      python -m controlplane.compose secrets
      --postgres /secrets/postgres/password --redis /secrets/redis/redis.conf --join /secrets/join/token
    restart: "no"
    network_mode: none
    volumes:
      - home:/var/lib/closeranks
      - postgres-secret:/secrets/postgres
      - redis-secret:/secrets/redis
      - join-token:/secrets/join

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: closeranks
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    volumes:
      - database:/var/lib/postgresql/data
      - postgres-secret:/secrets/postgres:ro
    networks: [database]
    shm_size: 256mb
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *checked
      # Over TCP, since the image's first start runs a passing server that listens only on a Unix socket.
      test: pg_isready --host 127.0.0.1 --port 5432 --username closeranks

  redis:
    image: redis:8
    command: redis-server /secrets/redis/redis.conf --bind 0.0.0.0 --port 6379
    restart: unless-stopped
    volumes:
      - redis-secret:/secrets/redis:ro
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *checked
      # It is up, and asks for a password.
      test: redis-cli -p 6379 ping 2>&1 | grep -q NOAUTH

  web:
    <<: *server
    command: >-
      python -m controlplane.compose web
      --host 0.0.0.0 --port ${CLOSERANKS_PORT:-8470} --name ${CLOSERANKS_NAME:-localhost}
    ports:
      - "${CLOSERANKS_BIND:-127.0.0.1}:${CLOSERANKS_PORT:-8470}:${CLOSERANKS_PORT:-8470}"
    healthcheck:
      <<: *checked
      test: python -c "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:${CLOSERANKS_PORT:-8470}/healthz')"

  reconciler:
    <<: *server
    command: python -m controlplane.compose reconciler
    healthcheck:
      <<: *checked
      test: python -m controlplane.compose check-lease
      interval: 15s

  node:
    <<: *closeranks
    command: >-
      closeranks node http://web:${CLOSERANKS_PORT:-8470}
      --token-file /secrets/join/token --name node --slots ${CLOSERANKS_SLOTS:-4}
    deploy:
      replicas: 2
    environment:
      CLOSERANKS_BEAT_FILE: /tmp/beat
    volumes:
      # Each replica locks a folder of its own in this volume, and has the identity that is kept there.
      - nodes:/var/lib/closeranks
      - join-token:/secrets/join:ro
    # For PyTorch's data loaders and NCCL. Closeranks' own shared memory is in memfds, which this does not limit.
    shm_size: ${CLOSERANKS_SHM_SIZE:-2gb}
    # A node that is told to stop first has its ranks store a checkpoint and deliver their files.
    stop_grace_period: 100s
    depends_on:
      web: {condition: service_healthy}
      reconciler: {condition: service_started}
    healthcheck:
      <<: *checked
      test: find /tmp/beat -newermt '10 seconds ago' | grep -q .

networks:
  # Ranks run users' code, and have no business here.
  database:
    internal: true

volumes:
  database:
  home:
  nodes:
  postgres-secret:
  redis-secret:
  join-token:
