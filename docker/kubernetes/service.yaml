# The metrics are left out: Prometheus must ask each pod.
# A Service balances connections, not requests. So with --drain-delay, a replica closes an HTTP connection after each
# response, and has gRPC clients connect again after a third of the delay.
apiVersion: v1
kind: Service
metadata:
  name: triton-ssd
  labels: {app.kubernetes.io/name: triton-ssd}
spec:
  selector: {app.kubernetes.io/name: triton-ssd}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: openai, port: 9000, targetPort: openai, appProtocol: http}
