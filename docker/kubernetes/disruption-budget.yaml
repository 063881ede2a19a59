apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton-ssd
  labels: {app.kubernetes.io/name: triton-ssd}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: triton-ssd}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # A replica that serves nobody does not hold up its node's maintenance.
