# The nodes do not start until this has a `token`. docs/pool.md shows how to set it.
apiVersion: v1
kind: Secret
metadata:
  name: opwire
type: Opaque
---
# The tenants and the published tensors. Its storage class must support flock across machines.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: opwire-state
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
