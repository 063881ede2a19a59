# prometheus.yml, for the network of ../compose.yaml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: triton-ssd # The alert SsdServerDown knows it by this name.
    static_configs:
      - targets: ["server:8002"]
