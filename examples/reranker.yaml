# A small reranker that needs no GPU.
#
#   curl http://reranker:8000/v1/rerank --json \
#     '{"model": "reranker", "query": "Where is Lyon?", "documents": ["Lyon is in France.", "Owls hunt at night."]}'
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: reranker
spec:
  model:
    huggingFace:
      repo: cross-encoder/ms-marco-MiniLM-L6-v2
  task: rerank # the default for this checkpoint
  device: cpu
