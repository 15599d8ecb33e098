# Routes each request to the least loaded replica of the InferenceModel `llama`, by the Gateway API Inference Extension.
# It needs that project's CRDs, a Gateway named `inference-gateway`, and llm-d's endpoint picker behind the Service
# `llama-picker`, started with the configuration at the end of this file.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: llama
spec:
  selector:
    matchLabels:
      shardwright.dev/model: llama
      # For a model that spans nodes, since only leaders serve:
      # apps.kubernetes.io/pod-index: "0"
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: llama-picker
    port:
      number: 9002
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: llama
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: llama
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: llama-picker
data:
  config.yaml: |
    apiVersion: llm-d.ai/v1
    kind: EndpointPickerConfig
    plugins:
      - type: metrics-data-source
      - type: core-metrics-extractor
        parameters:
          defaultEngine: shardwright
          engineConfigs:
            - name: shardwright
              queuedRequestsSpec: shardwright_requests_waiting
              runningRequestsSpec: shardwright_requests_running
              kvUsageSpec: shardwright_kv_cache_usage_ratio
      - type: queue-scorer
      - type: kv-cache-utilization-scorer
    dataLayer:
      sources:
        - pluginRef: metrics-data-source
          extractors:
            - pluginRef: core-metrics-extractor
    schedulingProfiles:
      - name: default
        plugins:
          - pluginRef: queue-scorer
          - pluginRef: kv-cache-utilization-scorer
