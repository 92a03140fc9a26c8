apiVersion: apps/v1
kind: Deployment
metadata:
  name: opwire-node
spec:
  replicas: 3
  # The proxy finds a new pod through DNS, which may be cached for 30 seconds in the cluster and as
  # long again on its machine. Until then an old pod must not drain.
  minReadySeconds: 75
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: opwire
      app.kubernetes.io/component: node
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # The service `opwire` would otherwise set OPWIRE_PORT, to a URL.
      enableServiceLinks: false
      # How long a pod that is to go may wait for its contexts to end.
      terminationGracePeriodSeconds: 3600
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: node
          image: opwire
          ports:
            - {name: http, containerPort: 8470}
          env:
            - name: OPWIRE_TOKEN
              valueFrom:
                secretKeyRef: {name: opwire, key: token}
            - {name: HOME, value: /tmp}
          # A node takes its number of threads and its memory limit from these.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            # A node that hangs cannot drain, so it is not given the hour.
            terminationGracePeriodSeconds: 10
          lifecycle:
            preStop:
              exec: {command: [opwire, drain, --wait]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/opwire}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: opwire-state}
        - name: scratch
          emptyDir: {}
---
# The name under which the proxy finds the nodes.
apiVersion: v1
kind: Service
metadata:
  name: opwire-node
spec:
  clusterIP: None
  # A draining node is not ready, and its contexts must still reach it.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: opwire
    app.kubernetes.io/component: node
  ports:
    - {name: http, port: 8470}
