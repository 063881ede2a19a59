apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: triton-ssd-models
  labels: {app.kubernetes.io/name: triton-ssd}
spec:
  accessModes: [ReadWriteMany] # Add a storageClassName, unless your default class has this mode.
  resources:
    requests: {storage: 200Gi}
