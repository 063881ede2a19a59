# The ensemble by concurrency. In this folder: model-analyzer profile -f config.yaml
profile_models:
  ensemble:
    cpu_only: true
    parameters:
      concurrency: [1, 2, 4, 8]

# It is measured as it is served. See as-served/ensemble/config.pbtxt.
model_repository: as-served
reload_model_disable: true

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
  measurement-request-count: 8
  stability-percentage: 999
  # GPU metrics are off.
  collect-metrics: false
  metrics-url: ""
  metrics-interval: ""
