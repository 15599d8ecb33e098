{{- define "shardwright.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "shardwright.selector" -}}
app.kubernetes.io/name: shardwright-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardwright.labels" -}}
{{ include "shardwright.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "shardwright.metadata" -}}
name: {{ include "shardwright.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "shardwright.labels" . | nindent 2 }}
{{- end }}

{{- define "shardwright.gateway.name" -}}
{{ .Release.Name }}-gateway
{{- end }}

{{- define "shardwright.gateway.selector" -}}
app.kubernetes.io/name: shardwright-gateway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "shardwright.gateway.labels" -}}
{{ merge (include "shardwright.gateway.selector" . | fromYaml) (include "shardwright.labels" . | fromYaml) | toYaml }}
{{- end }}

{{- define "shardwright.gateway.metadata" -}}
name: {{ include "shardwright.gateway.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "shardwright.gateway.labels" . | nindent 2 }}
{{- end }}

{{- /* What the pods of the operator and of the gateway have in common. Takes root, and the values of either. */}}
{{- define "shardwright.pod" -}}
{{- $security := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /* OpenShift gives each pod ids from its namespace's range, and refuses any others. */}}
{{- if not (.root.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- $security = merge $security (dict "runAsUser" 65532 "runAsGroup" 65532) }}
{{- end }}
{{- $placement := pick .values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- $architectures := .root.Values.imageArchitectures | default list }}
{{- if eq (len $architectures) 1 }}
{{- $_ := set $placement "nodeSelector" (merge (dict) ($placement.nodeSelector | default dict) (dict "kubernetes.io/arch" (first $architectures))) }}
{{- end -}}
enableServiceLinks: false
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field, $value := $placement }}
{{- with $value }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
securityContext: {{- mergeOverwrite $security (.values.podSecurityContext | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "shardwright.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- /*
A role and its binding. Takes root, suffix, rules, a namespace or none for the cluster, and an account or none for the
operator's.
*/}}
{{- define "shardwright.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $account := .account | default (include "shardwright.name" .root) }}
{{- $name := printf "%s-%s-%s" $account .root.Release.Namespace .suffix }}
{{- range list $kind (print $kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}
metadata:
  name: {{ $name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "shardwright.labels" $.root | nindent 4 }}
{{- if eq . $kind }}
rules: {{- include $.rules $.root | trim | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $account }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
