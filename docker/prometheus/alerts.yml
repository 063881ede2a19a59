groups:
  - name: triton-ssd
    rules:
      - alert: SsdServerDown
        expr: up{job="triton-ssd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer.
          description: If `serve` exited, its last lines give the cause.

      - alert: SsdTargetDown
        expr: ssd_target_up == 0
        labels: {severity: critical}
        annotations:
          summary: The target is dead or hung, so every request fails.
          description: "`serve` exits by itself. Restart any other Triton."

      - alert: SsdDraftDown
        expr: ssd_draft_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The draft is dead or hung, so requests are slower.
          description: "A dead draft needs a restart of the server: see --on-draft-failure."

      - alert: SsdRequestsFailing
        expr: |-
          sum without (finish_reason) (rate(ssd_requests_total{finish_reason=~"error|deadline"}[5m]))
          / sum without (finish_reason) (rate(ssd_requests_total[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail or pass their deadline.
          description: The log has a line for each request.

      - alert: SsdRequestsRefused
        expr: |-
          sum without (route, status, finish_reason) (
            rate(ssd_api_requests_total{status="503", route!~".*(health|ready|Live|Ready|metrics).*"}[2m])
            or rate(ssd_requests_total{finish_reason="unavailable"}[2m])
          )
          > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server keeps refusing requests.
          description: The log has the cause. If it is queue_full, add a server or raise --max-queue.

      - alert: SsdBadRequests
        expr: |-
          sum without (route, status) (rate(ssd_api_requests_total{status=~"4..", status!="499"}[5m]))
          / sum without (route, status) (rate(ssd_api_requests_total{route!~".*(health|ready|Live|Ready|metrics).*"}[5m]))
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 25% of requests are refused as wrong, such as for their key, their route or a field.
          description: The log has the cause and the client of each.

      - alert: SsdQueueNeverEmpties
        expr: ssd_requests_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests have been queueing for 10 minutes.
          description: Add a server, or raise --max-sequences and --kv-memory.

      - alert: SsdSlowFirstToken
        expr: histogram_quantile(0.95, rate(ssd_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests wait more than 10 seconds for a first token.
          description: If queue time is short, prefill is the cause.

      - alert: SsdKvExhausted
        expr: rate(ssd_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Running requests keep losing their KV.
          description: Raise --kv-memory, or lower --max-sequences. If clients ask for many choices, raise it.

      - alert: SsdLowHitRate
        expr: |-
          rate(ssd_cache_hits_total[5m])
          / (rate(ssd_cache_hits_total[5m]) + rate(ssd_cache_misses_total[5m]))
          < 0.6
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The speculation cache hits under 60% of the time.
          description: Raise --branches and --cache-capacity, choose a closer --draft, or use --mode auto.

      - alert: SsdLowAcceptance
        expr: rate(ssd_accepted_tokens_total[5m]) / rate(ssd_drafted_tokens_total[5m]) < 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The target accepts under 20% of the drafted tokens.
          description: Lower --lookahead, choose a closer --draft, or use --mode ar.
