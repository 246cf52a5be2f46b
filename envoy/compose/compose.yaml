# wholetrace beside the Runtime's own Compose project. `nylorun start` rewrites that project's file each time,
# so this is a project of its own, which joins the Runtime's network. See docs/deploying.md.
name: wholetrace

services:
  wholetrace:
    image: envoyproxy/envoy:v1.40.2
    entrypoint: [/wholetrace/wholetrace, run, sidecar]
    command: []
    environment:
      GLASSRAY_API_KEY: ${GLASSRAY_API_KEY:?the key of an OpenTelemetry source in Glassray}
      RUNTIME_API_KEY: ${RUNTIME_API_KEY:?an application key of the Runtime, for backfill}
      WHOLETRACE_TOKEN: ${WHOLETRACE_TOKEN:?a random token that exporters present}
      RUNTIME_URL: http://runtime:4000
      WHOLETRACE_CONFIG_FILE: /etc/wholetrace/wholetrace.yaml
      WHOLETRACE_STATE_DIR: /var/tmp/wholetrace
      WHOLETRACE_ADDRESS: 0.0.0.0
      WHOLETRACE_OTLP_ADDRESS: 0.0.0.0
    volumes:
      - type: bind
        source: ../../dist
        target: /wholetrace
        read_only: true
      # The whole directory is mounted, since a mounted file would not follow an editor that replaces it.
      - type: bind
        source: ${WHOLETRACE_CONFIG_DIR:-./config}
        target: /etc/wholetrace
        read_only: true
      # A new volume takes the mode of its mount point. Any user may write to /var/tmp, so Envoy's can.
      - journal:/var/tmp
    tmpfs: [/tmp]
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    networks: [runtime]
    healthcheck:
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/4318 && printf 'GET /ready HTTP/1.1\r\nHost:localhost\r\n\r\n' >&3 && head -n 1 <&3 | grep -q 200
      interval: 10s
      timeout: 5s
    restart: unless-stopped
    # The flush may take 25 s.
    stop_grace_period: 40s
    mem_limit: 1536m
    cpus: 2
    user: "101:101"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  journal:

networks:
  runtime:
    # `nylorun start` reads the same two variables.
    name: ${NYLORUN_COMPOSE_PROJECT:-nylorun-${NYLORUN_TENANT:-default}}
    external: true
