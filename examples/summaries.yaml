# BART, summarising 128 articles of up to 1024 tokens at once on one GPU. `prompt` may be a list of articles.
#
#   curl http://summaries:8000/v1/completions --json '{"model": "summaries", "prompt": ["ARTICLE", "ANOTHER"]}'
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: summaries
spec:
  model:
    huggingFace:
      repo: facebook/bart-large-cnn
  minConcurrentSequences: 128
  batch:
    maxTokens: 8192
    maxSequences: 512 # each beam counts: 128 articles of 4 beams
