# kubectl apply --kustomize docker. ../docs/deployment.md has the steps.
# It is not in kubernetes/, because kustomize reads no file above its own folder, and it needs settings/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kubernetes/deployment.yaml
  - kubernetes/service.yaml
  - kubernetes/autoscaler.yaml
  - kubernetes/disruption-budget.yaml

components: [] # [kubernetes/shared-models] downloads the models once for all replicas, on a ReadWriteMany volume.

images:
  - name: triton-ssd
    newName: registry.invalid/triton-ssd # where you pushed the image of gpu.Dockerfile
    newTag: gpu

configMapGenerator: # Its name gets a hash of the file, so applying an edit rolls the replicas.
  - name: triton-ssd-settings
    files: [settings.toml=settings/two-gpus.toml] # deployment.yaml must ask for as many GPUs as the file names.
