apiVersion: apps/v1
kind: Deployment
metadata:
  name: opwire-node
spec:
  # A cluster may have no GPU to spare for a new pod beside the old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: node
          image: opwire-gpu
          env:
            - {name: OPWIRE_DEVICE, value: "cuda:0"}
          resources:
            requests: {memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
