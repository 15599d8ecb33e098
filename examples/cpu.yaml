# A small chat model that needs neither a GPU nor a token.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smollm
spec:
  model:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  maxContextTokens: 2048
