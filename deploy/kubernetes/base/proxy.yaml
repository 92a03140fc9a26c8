apiVersion: apps/v1
kind: Deployment
metadata:
  name: opwire-proxy
spec:
  # Proxies share no state, and any of them can route any request.
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: opwire
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: docker.io/library/haproxy:2.6
          ports:
            - {name: http, containerPort: 8470}
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            # In full, since HAProxy uses no search domains.
            - name: OPWIRE_POOL_NODES
              value: opwire-node.$(NAMESPACE).svc.cluster.local:8470
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {cpu: "4", memory: 2Gi}
          # The proxy answers this itself. It stays ready while there is no node, to say so.
          readinessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: configuration, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: configuration
          configMap: {name: opwire-proxy}
---
# The pool's one address.
apiVersion: v1
kind: Service
metadata:
  name: opwire
spec:
  selector:
    app.kubernetes.io/name: opwire
    app.kubernetes.io/component: proxy
  ports:
    - {name: http, port: 8470}
