global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: headrace
    # Compose's DNS gives one address for each replica.
    dns_sd_configs:
      - {names: [headrace], type: A, port: 9464, refresh_interval: 10s}
