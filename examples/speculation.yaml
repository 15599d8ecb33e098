# Llama 3.3 70B, with Llama 3.2 1B to draft its tokens. Both are gated, and each source names its own token.
#
#   kubectl create secret generic hf --from-literal token=YOUR_TOKEN
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: llama-70b
spec:
  model:
    huggingFace:
      repo: meta-llama/Llama-3.3-70B-Instruct
      tokenSecretRef: {name: hf, key: token}
  speculation:
    method: draft # or eagle3, with a head as the model; ngram and mtp take no model
    model:
      huggingFace:
        repo: meta-llama/Llama-3.2-1B-Instruct
        tokenSecretRef: {name: hf, key: token}
    numSpeculativeTokens: 5
  maxContextTokens: 8192
