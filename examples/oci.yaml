# A model in a registry. In the model's folder, push it and make the Secret first:
#   oras push registry.example.com/models/llama-3.1-8b:v1 *.json *.safetensors
#   kubectl create secret docker-registry registry --docker-server registry.example.com --docker-username ... --docker-password ...
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: llama-oci
spec:
  model:
    oci:
      reference: registry.example.com/models/llama-3.1-8b:v1
      pullSecretRef:
        name: registry
