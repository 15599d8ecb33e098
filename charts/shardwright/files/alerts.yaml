# A Prometheus rules file. The pods' series need the labels `namespace`, `model` and `pod`, and those of a group
# `node_rank`, as the chart's PodMonitor sets them.
groups:
  - name: shardwright-operator
    rules:
      - alert: ShardwrightOperatorDown
        expr: absent(shardwright_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Shardwright operator leads. Models serve on, but no edit or scaling takes effect.

      - alert: ShardwrightReconcileErrors
        expr: sum(rate(shardwright_operator_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing to reconcile a model. Its log says which, and why.

      # Any reason that is not named here is a refusal or a failure, so a new one needs no new rule.
      - alert: ShardwrightModelFailing
        expr: >-
          sum by (reason) (shardwright_operator_models{
            reason!~"Complete|ScaledToZero|Sleeping|RolledBack",
            reason!~"Inspecting|Starting|RollingOut|ScalingDown|PodEvicted|WaitingForGpus|WaitingForNode|Unschedulable"
          }) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Models that are refused or failing with {{ $labels.reason }}: {{ $value }}. See kubectl get imodel -A."

      - alert: ShardwrightModelRolledBack
        expr: sum(shardwright_operator_models{reason="RolledBack"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Models whose edit failed, and that run an earlier revision: {{ $value }}. See kubectl get imodel -A."

      - alert: ShardwrightModelPending
        expr: sum by (reason) (shardwright_operator_models{reason=~"WaitingForGpus|WaitingForNode|Unschedulable"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Models with a pod that finds no node ({{ $labels.reason }}): {{ $value }}. See kubectl get imodel -A."

      # ShardwrightModelDown misses these: a pod with no node is not scraped, as if its model had been scaled to zero.
      - alert: ShardwrightModelWithoutNodes
        expr: sum(shardwright_operator_models_without_nodes) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Models that have served, and now have no pod on a node: {{ $value }}. See kubectl get imodel -A."

  - name: shardwright-gateway
    rules:
      # These requests never reach a pod, so no model's own metrics show them.
      - alert: ShardwrightGatewayErrors
        expr: >-
          sum by (inference_model) (rate(shardwright_gateway_responses_total{status=~"502|503"}[5m]))
          / sum by (inference_model) (rate(shardwright_gateway_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gateway gets no answer for {{ $value | humanizePercentage }} of the requests for {{ $labels.inference_model }}."

  - name: shardwright-models
    rules:
      # A model that has yet to serve, or that has been scaled to zero, is not down.
      - alert: ShardwrightModelDown
        expr: >-
          max by (namespace, model) (max_over_time(shardwright_ready[6h])) == 1
          and on (namespace, model) up
          unless on (namespace, model) shardwright_ready == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} has served, and now none of its pods is ready."

      - alert: ShardwrightServerErrors
        expr: >-
          sum by (namespace, model) (rate(shardwright_http_responses_total{status=~"5.."}[5m]))
          / sum by (namespace, model) (rate(shardwright_http_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: ShardwrightOverloaded
        expr: >-
          sum by (namespace, model) (rate(shardwright_http_responses_total{status="429"}[5m]))
          / sum by (namespace, model) (rate(shardwright_http_responses_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} refuses {{ $value | humanizePercentage }} of its requests with 429. Add replicas."

      # The workers of a group have no queue.
      - alert: ShardwrightRequestsQueued
        expr: min by (namespace, model) (shardwright_requests_waiting{node_rank=~"0?"} and shardwright_ready == 1) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait in every ready pod of {{ $labels.namespace }}/{{ $labels.model }}. Add replicas."

      - alert: ShardwrightKvCacheFull
        expr: sum by (namespace, model) (rate(shardwright_preemptions_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} keeps preempting requests. Add replicas or shards, or use an FP8 cache."

      - alert: ShardwrightSlowCollective
        expr: max by (namespace, model, pod, mode) (shardwright_collective_info{mode!="nccl"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The GPUs of {{ $labels.namespace }}/{{ $labels.pod }} sum their results by {{ $labels.mode }}, which may be slower than NCCL's best."
