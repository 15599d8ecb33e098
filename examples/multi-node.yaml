# A model that no node holds: on nodes of 8 × H100, each replica is a group of two pods. See docs/groups.md.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: llama-405b
spec:
  model:
    huggingFace:
      repo: meta-llama/Llama-3.1-405B-Instruct
      tokenSecretRef:
        name: hf-token
  maxNodes: 4
  # With this, an autoscaler may add the nodes.
  gpu:
    type: H100
    perNode: 8
  group:
    topologyKey: topology.kubernetes.io/zone
    # For EFA on a p5.48xlarge, with a runtime image that has AWS's NCCL plugin. Without it, NCCL uses TCP.
    # resources:
    #   vpc.amazonaws.com/efa: 32
    #   hugepages-2Mi: 5120Mi
  # To have Kueue admit each group whole.
  # podLabels:
  #   kueue.x-k8s.io/queue-name: serving
