# Put the provider's key in smtp-pacer.key, set the upstream below, and run `docker compose up -d`.
# Other services in this file send to smtp-pacer:2525. See docs/containers.md.
services:
  smtp-pacer:
    build: .
    image: smtp-pacer
    restart: unless-stopped
    environment:
      SMTP_PACER_UPSTREAM_PROVIDER: bird
      SMTP_PACER_UPSTREAM_LIMITS: 100/1m
      SMTP_PACER_UPSTREAM_PASSWORD_FILE: /run/secrets/key
      # Authorised clients: the address pools from which Docker allocates its networks.
      # Do not publish the port, since external clients could then appear to connect from these ranges.
      SMTP_PACER_LISTEN_NETWORKS: 172.16.0.0/12, 192.168.0.0/16
    secrets: [key]
    volumes:
      - spool:/var/lib/smtp-pacer
    # Must exceed stop_timeout.
    stop_grace_period: 1m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  key:
    file: smtp-pacer.key

# The volume outlives the container. `docker compose down --volumes` deletes it, with any queued mail.
volumes:
  spool:
