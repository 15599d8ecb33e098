# M2M-100, translating on two GPUs. Both work on every step, and requests that find the queue full get 429.
# For two copies with a GPU each, replace `shards` with `replicas`.
#
#   curl http://translation:8000/v1/completions --json \
#     '{"model": "translation", "prompt": "Good morning.", "src_lang": "en", "tgt_lang": "fr"}'
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: translation
spec:
  model:
    huggingFace:
      repo: facebook/m2m100_1.2B
  shards: 2
