# Apply this once in a namespace, and then an InferenceService such as kserve-service.yaml.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tensorserve
spec:
  annotations: { prometheus.kserve.io/path: /metrics, prometheus.kserve.io/port: "8080" }
  protocolVersions: [v2, grpc-v2]
  supportedModelFormats:
    - { name: onnx, version: "1", autoSelect: false }
    - { name: tensorserve, version: "1", autoSelect: true }
  containers:
    - name: kserve-container
      image: tensorserve:0.1.0
      args: [serve, --port, "8080", --model-repository, /mnt/models]
      env:
        # Models from an oci:// address may appear after this container has started.
        - { name: TENSORSERVE_WAIT_FOR_MODELS, value: "true" }
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      resources:
        requests: { cpu: "2", memory: 4Gi }
        limits: { cpu: "2", memory: 4Gi }
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        capabilities: { drop: [ALL] }
      volumeMounts: [{ name: tmp, mountPath: /tmp }]
  volumes: [{ name: tmp, emptyDir: {} }]
