# Settings come from .env; see docs/operating.md. Choose the profile gpu or cpu.
name: stereotax

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-environment: &environment
  STEREOTAX_HOME: /data
  STEREOTAX_REDIS: redis://:${REDIS_PASSWORD:?set it in .env, to letters and digits}@redis:6379

x-worker: &worker
  <<: *service
  build: {context: ., target: worker}
  environment:
    <<: *environment
    HF_TOKEN: "${HF_TOKEN:-}"
  volumes: ["data:/data", "models:/models", "cache:/cache"]
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    test: [CMD, stereotax, doctor, --worker]
    interval: 30s
    timeout: 20s
    start_period: 30m  # the first start downloads and compiles the model

services:
  redis:
    <<: *service
    image: redis:7.4-alpine
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    # On standard input, since any account on the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        bind 0.0.0.0
        port 6379
        requirepass "$$REDISCLI_AUTH"
        dir /data
        appendonly yes
        appendfsync always
        maxmemory-policy noeviction
        save ""
        END
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, sh, -c, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s
      start_period: 5m

  server:
    <<: *service
    build: {context: ., target: server}
    command: [stereotax, server, --host, 0.0.0.0, --port, "8470"]
    environment: *environment
    ports: ["127.0.0.1:${STEREOTAX_PORT:-8470}:8470"]
    volumes: ["data:/data"]
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import httpx; httpx.get("http://127.0.0.1:8470/healthz?workers=false", trust_env=False).raise_for_status()
      interval: 10s
      start_period: 1m

  worker:
    <<: *worker
    profiles: [gpu]
    command: [stereotax, worker, --model, "${STEREOTAX_MODEL:?set it in .env}", --device, cuda]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${STEREOTAX_GPU:-0}"], capabilities: [gpu]}

  worker-cpu:
    <<: *worker
    profiles: [cpu]
    command: [stereotax, worker, --model, "${STEREOTAX_MODEL:?}", --device, cpu]

volumes:
  redis:
  data:
  models:
  cache:
