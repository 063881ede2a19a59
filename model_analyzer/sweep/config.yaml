# A sweep of the orchestrator's parameters. In this folder: model-analyzer profile -f config.yaml
# The server needs --model-control-mode=explicit --load-model='*', and input.json holds its target's token ids.
profile_models:
  orchestrator:
    cpu_only: true
    parameters:
      concurrency: [1]
    model_config_parameters:
      parameters:
        mode: {string_value: ['ssd']}
        lookahead: {string_value: ['3', '5', '7']}
        branches: {string_value: ['4', '16']}

# With the clients fixed, the lowest mean latency is the highest throughput, and no window's edge blurs it.
objectives: [perf_latency_avg]

triton_launch_mode: remote
triton_grpc_endpoint: 127.0.0.1:8001
export_path: .
dcgm_disable: true
duration_seconds: 1
run_config_search_mode: brute
run_config_search_disable: true
inference_output_fields: [model_name, model_config_path, concurrency, perf_throughput, perf_latency_avg,
  perf_latency_p99]

# A slow machine may take long. The server ends a request that hangs.
perf_analyzer_timeout: 86400
perf_analyzer_flags:
  async: true
  streaming: true
  input-data: [input.json]
  # Three windows, each of at least a second and one pass through the prompts. Prompts differ, so windows may.
  measurement-mode: count_windows
  measurement-request-count: 4
  stability-percentage: 999
  # GPU metrics are off.
  collect-metrics: false
  metrics-url: ""
  metrics-interval: ""
