# No images are published: build both, push them to your registry, and give their whole references here.
operator:
  image: localhost/shardwright-operator:0.1.0

runtime:
  # What the model pods run. Changing it replaces them.
  image: localhost/shardwright-runtime:0.1.0

hub:
  # The Hugging Face hub or a mirror of it. The operator and the model pods must both reach it.
  endpoint: https://huggingface.co
