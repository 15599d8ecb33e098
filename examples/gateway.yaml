# A model behind the chart's gateway (gateway.enabled=true). It sleeps after five idle minutes, and a request wakes it.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smollm
spec:
  model:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  gateway: {}
  scaling:
    minReplicas: 0
    maxReplicas: 3
    idleSeconds: 300
  # Room for adapters, so that adding the first one replaces no pod.
  lora: {}
