# promtool test rules docker/prometheus/alerts_test.yml
# Each test asks for all firing alerts, by name and server. So it also shows that the others stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a server is down, but not one that missed a scrape, nor another job
    interval: 1m
    input_series:
      - {series: 'up{job="triton-ssd", instance="down"}', values: "1 0 0 0"}
      - {series: 'up{job="triton-ssd", instance="blip"}', values: "1 1 1 0"}
      - {series: 'up{job="other", instance="other"}', values: "0 0 0 0"}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="SsdServerDown", instance="down", severity="critical"}', value: 1}

  - name: the target counts at once, and the draft unless it comes back
    interval: 1m
    input_series:
      - {series: 'ssd_target_up{instance="up"}', values: "1 1 1 1"}
      - {series: 'ssd_target_up{instance="no-target"}', values: "1 1 1 0"}
      - {series: 'ssd_draft_up{instance="no-draft"}', values: "1 0 0 0"}
      - {series: 'ssd_draft_up{instance="back"}', values: "0 0 1 0"}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="SsdTargetDown", instance="no-target", severity="critical"}', value: 1}
          - {labels: '{alertname="SsdDraftDown", instance="no-draft", severity="warning"}', value: 1}

  - name: errors and deadlines add up, and what clients cause does not count
    interval: 1m
    input_series:
      - {series: 'ssd_requests_total{instance="failing", finish_reason="stop"}', values: "0+94x10"}
      - {series: 'ssd_requests_total{instance="failing", finish_reason="error"}', values: "0+3x10"}
      - {series: 'ssd_requests_total{instance="failing", finish_reason="deadline"}', values: "0+3x10"}
      - {series: 'ssd_requests_total{instance="fine", finish_reason="cancelled"}', values: "0+48x10"}
      - {series: 'ssd_requests_total{instance="fine", finish_reason="invalid"}', values: "0+48x10"}
      - {series: 'ssd_requests_total{instance="fine", finish_reason="error"}', values: "0+4x10"}
      - {series: 'ssd_requests_total{instance="idle", finish_reason="error"}', values: "7x10"}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SsdRequestsFailing", instance="failing", severity="critical"}', value: 1}

  - name: lasting overload, but not a burst
    interval: 1m
    input_series:
      - {series: 'ssd_requests_total{instance="full", finish_reason="unavailable"}', values: "0+1x12"}
      - {series: 'ssd_requests_waiting{instance="full"}', values: "1x12"}
      - {series: 'ssd_preemptions_total{instance="full"}', values: "0+1x12"}
      - {series: 'ssd_requests_total{instance="burst", finish_reason="unavailable"}', values: "0x11 500"}
      - {series: 'ssd_requests_waiting{instance="burst"}', values: "0x6 900x5"}
      - {series: 'ssd_preemptions_total{instance="burst"}', values: "0x11 50"}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="SsdRequestsRefused", instance="full", severity="warning"}', value: 1}
          - {labels: '{alertname="SsdQueueNeverEmpties", instance="full", severity="warning"}', value: 1}
          - {labels: '{alertname="SsdKvExhausted", instance="full", severity="warning"}', value: 1}

  - name: what the front door refuses, but not probes, nor clients that leave
    interval: 1m
    input_series:
      - {series: 'ssd_api_requests_total{instance="full", route="/v1/messages", status="503"}', values: "0+1x12"}
      - {series: 'ssd_api_requests_total{instance="locked", route="/v1/messages", status="401"}', values: "0+26x12"}
      - {series: 'ssd_api_requests_total{instance="locked", route="/v1/messages", status="200"}', values: "0+74x12"}
      - {series: 'ssd_api_requests_total{instance="locked", route="/health", status="200"}', values: "0+900x12"}
      - {series: 'ssd_api_requests_total{instance="fine", route="/v1/messages", status="400"}', values: "0+24x12"}
      - {series: 'ssd_api_requests_total{instance="fine", route="/v1/messages", status="499"}', values: "0+76x12"}
      - {series: 'ssd_api_requests_total{instance="fine", route="/v2/health/ready", status="503"}', values: "0+9x12"}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="SsdRequestsRefused", instance="full", severity="warning"}', value: 1}
          - {labels: '{alertname="SsdBadRequests", instance="locked", severity="warning"}', value: 1}

  - name: 6% of first tokens are slow, but not 4%
    interval: 1m
    input_series:
      - {series: 'ssd_time_to_first_token_seconds_bucket{instance="slow", le="10"}', values: "0+94x12"}
      - {series: 'ssd_time_to_first_token_seconds_bucket{instance="slow", le="15"}', values: "0+100x12"}
      - {series: 'ssd_time_to_first_token_seconds_bucket{instance="slow", le="+Inf"}', values: "0+100x12"}
      - {series: 'ssd_time_to_first_token_seconds_bucket{instance="fine", le="10"}', values: "0+96x12"}
      - {series: 'ssd_time_to_first_token_seconds_bucket{instance="fine", le="15"}', values: "0+100x12"}
      - {series: 'ssd_time_to_first_token_seconds_bucket{instance="fine", le="+Inf"}', values: "0+100x12"}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="SsdSlowFirstToken", instance="slow", severity="warning"}', value: 1}

  - name: speculation that does not pay, but not a server that does none
    interval: 1m
    input_series:
      - {series: 'ssd_cache_hits_total{instance="poor"}', values: "0+59x17"}
      - {series: 'ssd_cache_misses_total{instance="poor"}', values: "0+41x17"}
      - {series: 'ssd_accepted_tokens_total{instance="poor"}', values: "0+19x17"}
      - {series: 'ssd_drafted_tokens_total{instance="poor"}', values: "0+100x17"}
      - {series: 'ssd_cache_hits_total{instance="fine"}', values: "0+61x17"}
      - {series: 'ssd_cache_misses_total{instance="fine"}', values: "0+39x17"}
      - {series: 'ssd_accepted_tokens_total{instance="fine"}', values: "0+21x17"}
      - {series: 'ssd_drafted_tokens_total{instance="fine"}', values: "0+100x17"}
      - {series: 'ssd_cache_hits_total{instance="ar"}', values: "0x17"}
      - {series: 'ssd_cache_misses_total{instance="ar"}', values: "0x17"}
      - {series: 'ssd_accepted_tokens_total{instance="ar"}', values: "0x17"}
      - {series: 'ssd_drafted_tokens_total{instance="ar"}', values: "0x17"}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - {labels: '{alertname="SsdLowHitRate", instance="poor", severity="info"}', value: 1}
          - {labels: '{alertname="SsdLowAcceptance", instance="poor", severity="info"}', value: 1}
