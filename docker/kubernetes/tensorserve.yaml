apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorserve
spec:
  selector:
    matchLabels: { app: tensorserve }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: tensorserve }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # The drain's delay of 5 seconds and timeout of 45, and time for the last responses.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tensorserve
          image: tensorserve:0.1.0
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          env:
            # Requests still arrive until every proxy has heard that the pod is going.
            - { name: TENSORSERVE_DRAIN_DELAY, value: "5" }
            - { name: TENSORSERVE_DRAIN_TIMEOUT, value: "45" }
            - { name: TENSORSERVE_LOG_JSON, value: "true" }
            # Unset if there is no such secret. An empty one is refused.
            - name: TENSORSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: tensorserve, key: api-key, optional: true }
          # Threads and memory budgets are sized from these limits.
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          # With TLS, give each probe `scheme: HTTPS`.
          startupProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 3
            timeoutSeconds: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # Replace with the volume that holds your model repository.
        - { name: models, emptyDir: {} }
        # With several workers, this holds a copy of each loaded model.
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: tensorserve
spec:
  selector: { app: tensorserve }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tensorserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tensorserve }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        # Small requests keep only one of the two cores busy.
        target: { type: Utilization, averageUtilization: 40 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensorserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: tensorserve }
