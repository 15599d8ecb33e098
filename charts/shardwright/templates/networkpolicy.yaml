{{- /* A rule with no peers would admit everyone, so there is then no rule. The kubelet's probes always pass. */}}
{{- define "shardwright.ingress" -}}
policyTypes: [Ingress]
{{- with . }}
ingress:
  - ports:
      - port: http
    from: {{- toYaml . | nindent 6 }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $home := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $gateway := list }}
{{- if (.Values.gateway).enabled }}
{{- $pods := dict "matchLabels" (include "shardwright.gateway.selector" . | fromYaml) }}
{{- $gateway = list (dict "namespaceSelector" $home "podSelector" $pods) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "shardwright.gateway.metadata" . | nindent 2 }}
spec:
  podSelector: {{- toYaml $pods | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- $clients := dig "gatewayClients" (list (dict "namespaceSelector" dict)) $policy }}
    {{- range $port, $peers := dict "http" $clients "metrics" $policy.scrapers }}
    {{- with $peers }}
    - ports:
        - port: {{ $port }}
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- end }}
---
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "shardwright.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "shardwright.selector" . | nindent 6 }}
  {{- include "shardwright.ingress" (concat $policy.scrapers $gateway) | nindent 2 }}
{{- /* The operator asks pods for their progress, their load and their adapters. */}}
{{- $pods := dict "matchLabels" (include "shardwright.selector" . | fromYaml) }}
{{- $operator := dict "namespaceSelector" $home "podSelector" $pods }}
{{- range $policy.modelNamespaces | default (compact (list .Values.watchNamespace)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-models
  namespace: {{ quote . }}
  labels: {{- include "shardwright.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: shardwright.dev/model, operator: Exists}
  {{- include "shardwright.ingress" (concat $policy.clients $policy.scrapers (list $operator) $gateway) | nindent 2 }}
{{- end }}
{{- end }}
