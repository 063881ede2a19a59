# Only the models are shared. Each replica keeps its own logs and compiled kernels.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [claim.yaml]

patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: triton-ssd}
      spec:
        template:
          spec:
            containers:
              - name: server
                volumeMounts: [{name: models, mountPath: /cache/huggingface}]
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: triton-ssd-models}
