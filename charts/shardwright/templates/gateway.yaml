{{- /* All that the gateway may do. It reads no Secret and writes nothing: the operator checks keys and wakes models. */}}
{{- define "shardwright.rules.gateway-models" }}
- apiGroups: [shardwright.dev]
  resources: [inferencemodels]
  verbs: [list, watch]
{{- include "shardwright.rules.gateway-endpoints" . }}
{{- end }}

{{- define "shardwright.rules.gateway-endpoints" }}
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}

{{- if (.Values.gateway).enabled }}
{{- /* `helm upgrade --reuse-values` leaves newer values absent, so their defaults are repeated here. */}}
{{- $gateway := .Values.gateway }}
{{- $name := include "shardwright.gateway.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "shardwright.gateway.metadata" . | nindent 2 }}
{{ include "shardwright.grant" (dict "root" . "account" $name "suffix" "models" "rules" "shardwright.rules.gateway-models" "namespace" .Values.watchNamespace) }}
{{- if .Values.watchNamespace }}
{{ include "shardwright.grant" (dict "root" . "account" $name "suffix" "operator" "rules" "shardwright.rules.gateway-endpoints" "namespace" .Release.Namespace) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "shardwright.gateway.metadata" . | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 2 $gateway }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "shardwright.gateway.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardwright.gateway.labels" . | nindent 8 }}
      {{- with $gateway.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "shardwright.pod" (dict "root" . "values" $gateway) | nindent 6 }}
      # As for a model's pod: enough for a long answer. It exits as soon as its last client has left.
      terminationGracePeriodSeconds: 315
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "shardwright.gateway.selector" . | nindent 14 }}
      containers:
        - name: gateway
          image: {{ .Values.operator.image | quote }}
          args:
            - gateway
            - "--metrics-listen=[::]:8080"
            - --operator-service={{ include "shardwright.name" . }}
            {{- with .Values.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- range $limit, $value := $gateway.limits }}
            - --{{ kebabcase $limit }}={{ int $value }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8000
            - name: metrics
              containerPort: 8080
          # It listens only once it has listed the models.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # Until every proxy has dropped the pod.
            preStop:
              sleep: {seconds: 5}
          resources: {{- dig "resources" (dict "requests" (dict "cpu" "50m" "memory" "128Mi")) $gateway | toYaml | nindent 12 }}
          {{- include "shardwright.container" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "shardwright.gateway.metadata" . | nindent 2 }}
  {{- with ($gateway.service).annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ ($gateway.service).type | default "ClusterIP" }}
  selector: {{- include "shardwright.gateway.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "shardwright.gateway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "shardwright.gateway.selector" . | nindent 6 }}
---
# By its endpoints, the gateway finds the operator.
apiVersion: v1
kind: Service
metadata: {{- include "shardwright.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "shardwright.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
