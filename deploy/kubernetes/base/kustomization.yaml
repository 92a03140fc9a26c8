apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../haproxy, state.yaml, nodes.yaml, proxy.yaml]
images:
  # Where you pushed the image that the Dockerfile builds.
  - {name: opwire, newName: registry.example.com/opwire, newTag: cpu}
