# A model in an S3 bucket. Make the Secret first:
#   kubectl create secret generic s3 --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
# For IRSA or EKS Pod Identity, leave out credentialsSecretRef, and set spec.serviceAccountName.
apiVersion: shardwright.dev/v1alpha1
kind: InferenceModel
metadata:
  name: llama-s3
spec:
  model:
    s3:
      uri: s3://models/llama-3.1-8b
      endpoint: https://minio.example.com:9000 # leave out for Amazon S3
      region: us-east-1
      credentialsSecretRef:
        name: s3
