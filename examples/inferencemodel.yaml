# Llama 2 70B, on as few GPUs of one node as hold it. If no node can, the Planned condition says what would.
#
# The repository is gated. Accept its terms on the hub, then:
#   kubectl create secret generic hf --from-literal token=YOUR_TOKEN
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: llama
spec:
  model:
    huggingFace:
      repo: meta-llama/Llama-2-70b-chat-hf
      tokenSecretRef:
        name: hf
        key: token
        optional: true # a mirror may need no token
