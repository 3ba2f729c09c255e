scrape_configs:
  - job_name: fedserve
    scrape_interval: 15s
    static_configs:
      - targets: ["fedserve:7041"]
