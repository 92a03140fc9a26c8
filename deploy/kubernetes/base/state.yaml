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
---
# Most drivers do not apply `fsGroup` to a ReadWriteMany volume, so a new one belongs to root.
# A job of its own, so that the nodes still run where pods may not be root.
apiVersion: batch/v1
kind: Job
metadata:
  name: opwire-state-owner
spec:
  activeDeadlineSeconds: 900
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: chown
          image: docker.io/library/busybox:1.37
          command: [chown, "10001", /var/lib/opwire]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/opwire}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: opwire-state}
