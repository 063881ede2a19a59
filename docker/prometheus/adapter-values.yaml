# Values for the Helm chart prometheus-community/prometheus-adapter. They give ../kubernetes/autoscaler.yaml its metrics.
# Also set prometheus.url and prometheus.port to the address of your Prometheus.
rules:
  custom:
    - seriesQuery: '{__name__=~"ssd_requests_(waiting|running)", namespace!="", pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      # Over a minute, so that one burst starts no replica.
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
