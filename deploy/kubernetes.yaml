# An application with slotmux as its sidecar, for Kubernetes 1.29 or later. Replace the two images
# and the seed, and create the Secret:
#
#   kubectl create secret generic slotmux --from-literal=cluster-password=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: slotmux
data:
  slotmux.yaml: |
    workers: 1
    log:
      format: json
    cluster:
      seeds: ["redis-cluster:6379"]
      password_file: /etc/slotmux/cluster-password
      health_poll: 0s  # or every pod would poll every node
    clients:
      memory_limit: 128mb  # well below the container's limit
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels:
      app: app
  template:
    metadata:
      labels:
        app: app
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9379"
    spec:
      terminationGracePeriodSeconds: 45  # the application's time to stop, plus `drain`
      initContainers:
        - name: slotmux
          image: registry.example.com/slotmux:0.1.0
          # This makes it a sidecar: it starts before the application and is stopped after it.
          restartPolicy: Always
          # Only the pod reaches the data port. The kubelet and Prometheus reach the admin port.
          args:
            - --config=/etc/slotmux/slotmux.yaml
            - --listen=127.0.0.1:6379
            - --admin=0.0.0.0:9379
          ports:
            - name: slotmux-admin
              containerPort: 9379
          # The application starts once the cluster has been reached.
          startupProbe:
            httpGet: {path: /readyz, port: 9379}
            periodSeconds: 1
            failureThreshold: 300
          # Remove this one if the application can work without the cluster.
          readinessProbe:
            httpGet: {path: /readyz, port: 9379}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 9379}
            periodSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 32Mi}
            limits: {memory: 384Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # Without subPath, so that a changed Secret reaches the running proxy.
            - name: slotmux
              mountPath: /etc/slotmux
              readOnly: true
      containers:
        - name: app
          image: registry.example.com/app:1.0.0
          env:
            - name: REDIS_URL
              value: redis://127.0.0.1:6379
      volumes:
        - name: slotmux
          projected:
            sources:
              - configMap: {name: slotmux}
              - secret: {name: slotmux}
