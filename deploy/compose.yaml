services:
  fedserve:
    image: fedserve
    build: { context: .., dockerfile: deploy/Containerfile }
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 2m  # for transfers to end and one round to be aggregated
    ports: ["7040:7040", "127.0.0.1:7041:7041"]
    tmpfs: [/tmp]
    volumes:
      - ./config:/etc/fedserve:ro
      - state:/var/lib/fedserve
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:7041/healthz')"]
      start_period: 2m

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus

volumes:
  state:
  metrics:
