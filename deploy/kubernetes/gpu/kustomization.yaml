# One GPU for each node. The cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: nodes.yaml
images:
  # Where you pushed the image of the Dockerfile's target `gpu`.
  - {name: opwire-gpu, newName: registry.example.com/opwire, newTag: gpu}
