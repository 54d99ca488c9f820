apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: models
spec:
  predictor:
    model:
      runtime: tensorserve
      modelFormat: { name: onnx }
      # KServe assumes v1, and then finds no runtime.
      protocolVersion: v2
      # Replace with the place of your model repository, which holds NAME/VERSION/model.onnx.
      storageUri: pvc://models/repository
      # For gRPC in place of HTTP, add:
      # ports: [{ name: h2c, containerPort: 8001, protocol: TCP }]
