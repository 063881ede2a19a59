# prometheus.yml, for a Prometheus in the cluster that may list and watch pods.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: triton-ssd # The alert SsdServerDown knows it by this name.
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=triton-ssd}]
    relabel_configs:
      # A replica that loads has no metrics yet, and is not down.
      - {action: keep, source_labels: [__meta_kubernetes_pod_ready], regex: "true"}
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      # The adapter finds a pod's series by these.
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
