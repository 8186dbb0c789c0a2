# PostgreSQL and two hosts. Run ./make-secrets first; see docs/deployment.md.
name: broker

x-host: &host
  build: { context: .., dockerfile: deploy/Containerfile }
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 60s # Longer than `drain_s`.
  restart: unless-stopped
  networks: [default, database]
  secrets: [database_url, certificate, key]

services:
  database:
    image: postgres:15
    environment:
      POSTGRES_USER: broker
      POSTGRES_PASSWORD_FILE: /run/secrets/database_password
    secrets: [database_password]
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    restart: unless-stopped
    healthcheck:
      # Over TCP, which is off while the image makes the database.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, broker]
      interval: 2s
      start_period: 60s

  host-a:
    <<: *host
    command: [broker-host, first, "https://${BROKER_NAME:-localhost}:8443", --port, "8443", --http-mcp]
    environment: { BROKER_ROOT: /var/lib/broker/host-a }
    volumes: ["host-a:/var/lib/broker"]
    ports: ["${BROKER_LISTEN:-127.0.0.1}:8443:8443"]
    depends_on:
      database: { condition: service_healthy }

  make-standby:
    <<: *host
    command: [broker-host, standby, "https://${BROKER_NAME:-localhost}:8444", /var/lib/standby/host-b]
    environment: { BROKER_ROOT: /var/lib/broker/host-a }
    volumes: ["host-a:/var/lib/broker", "host-b:/var/lib/standby"]
    restart: "no"
    healthcheck: { disable: true }
    depends_on:
      host-a: { condition: service_healthy }

  host-b:
    <<: *host
    command: [broker, serve, --port, "8444", --http-mcp]
    environment: { BROKER_ROOT: /var/lib/broker/host-b }
    volumes: ["host-b:/var/lib/broker"]
    ports: ["${BROKER_LISTEN:-127.0.0.1}:8444:8444"]
    depends_on:
      make-standby: { condition: service_completed_successfully }

networks:
  database: { internal: true }

volumes:
  database:
  host-a:
  host-b:

secrets:
  certificate: { file: secrets/certificate.pem }
  database_password: { file: secrets/database_password }
  database_url: { file: secrets/database_url }
  key: { file: secrets/key.pem }
