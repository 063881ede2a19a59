apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-ssd
  labels: {app.kubernetes.io/name: triton-ssd}
spec:
  # autoscaler.yaml sets the replicas. A number here would undo its choice at every apply.
  selector:
    matchLabels: {app.kubernetes.io/name: triton-ssd}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # A surplus replica would wait for ever for GPUs that are in use.
  progressDeadlineSeconds: 7800 # beyond the startup probe's patience
  template:
    metadata:
      labels: {app.kubernetes.io/name: triton-ssd}
    spec:
      terminationGracePeriodSeconds: 150 # --drain-delay, --drain-timeout, and 15 s for Triton to stop
      shareProcessNamespace: true # The pod's first process then reaps those that a dead model leaves.
      enableServiceLinks: false # The Service would set TRITON_SSD_PORT and more, among our own variables.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: triton-ssd}
      containers:
        - name: server
          image: triton-ssd
          args:
            - serve
            - --config=/settings/settings.toml
            - --host=0.0.0.0
            - --api-key-file=/keys/api-keys # The kubelet keeps it up to date, so keys change without a restart.
            - --drain-delay=15 # in place of a preStop sleep, and it also covers --on-draft-failure restart
            - --drain-timeout=120
            - --verbose # so that `kubectl logs` has Triton's log, with its line for each request
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: triton-ssd, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: openai, containerPort: 9000}
          # The cores and the memory are estimates, and each of vLLM's workers needs more. The GPUs count from cuda:0.
          resources: # No CPU limit: a throttled orchestrator would leave the GPUs idle.
            requests: {cpu: 6, memory: 32Gi, nvidia.com/gpu: 2}
            limits: {memory: 32Gi, nvidia.com/gpu: 2}
          startupProbe: # Two hours: the first start downloads the models.
            httpGet: {port: openai, path: /health}
            periodSeconds: 5
            timeoutSeconds: 2
            failureThreshold: 1440
          readinessProbe:
            httpGet: {port: openai, path: /health}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          livenessProbe: # Not /health, which fails during a restart. When a model fails, `serve` exits by itself.
            httpGet: {port: openai, path: /health/live}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError # `kubectl describe` then shows why `serve` exited.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: settings
          configMap: {name: triton-ssd-settings}
        - name: keys # Without this Secret and its entry, the pod does not start.
          secret:
            secretName: triton-ssd
            items: [{key: TRITON_SSD_API_KEY, path: api-keys}]
        - name: cache # models, compiled kernels and logs, for as long as the pod lives
          emptyDir: {}
        - name: shared-memory # Triton's tensors, and NCCL's buffers. It counts towards the memory limit.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
