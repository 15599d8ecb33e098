# BlenderBot, split over four GPUs, for many chats at once. Its generation config turns on beam search.
#
#   curl http://blenderbot:8000/v1/chat/completions --json \
#     '{"model": "blenderbot", "messages": [{"role": "user", "content": "Do you have any pets?"}]}'
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: blenderbot
spec:
  model:
    huggingFace:
      repo: facebook/blenderbot-3B
  shards: 4
  minConcurrentSequences: 32
  batch:
    maxSequences: 320 # each beam counts: 32 chats of 10 beams
