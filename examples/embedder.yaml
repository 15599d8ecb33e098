# A small embedder that needs no GPU. Its pooling and its length limit come from sentence-transformers' files.
#
#   curl http://embedder:8000/v1/embeddings --json '{"model": "embedder", "input": ["One text", "and another"]}'
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: embedder
spec:
  model:
    huggingFace:
      repo: sentence-transformers/all-MiniLM-L6-v2
  task: embed # the default for this checkpoint
  device: cpu
