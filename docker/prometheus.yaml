scrape_configs:
  - job_name: tensorserve
    scrape_interval: 15s
    # With an API key, add: authorization: { credentials_file: /path/to/key }
    static_configs:
      - targets: ["tensorserve:8000", "tensorserve-gpu:8000"]
