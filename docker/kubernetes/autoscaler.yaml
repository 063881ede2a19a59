# Its metrics come through ../prometheus/kubernetes.yml and ../prometheus/adapter-values.yaml.
# Until they do, it stays at minReplicas, and `kubectl get hpa triton-ssd` shows no figures.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-ssd
  labels: {app.kubernetes.io/name: triton-ssd}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton-ssd}
  minReplicas: 2 # With one, an update leaves none.
  maxReplicas: 8
  metrics: # The one that asks for more replicas wins.
    - type: Pods
      pods:
        metric: {name: ssd_requests_waiting}
        target: {type: AverageValue, averageValue: "2"}
    - type: Pods # An empty queue alone would remove busy replicas, and so bring the queue back.
      pods:
        metric: {name: ssd_requests_running}
        target: {type: AverageValue, averageValue: "6"} # three quarters of --max-sequences
  behavior: # A replica takes minutes to load, and the queue grows meanwhile.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 2, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
