# prometheus --config.file prometheus.yml
# /metrics needs no API key, and its names are vLLM's, so dashboards made for vLLM work.
scrape_configs:
  - job_name: draftwood
    scrape_interval: 5s
    static_configs:
      - targets: ["127.0.0.1:8000", "127.0.0.1:8001"]
