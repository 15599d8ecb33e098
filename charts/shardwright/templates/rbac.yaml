{{- define "shardwright.rules.models" }}
- apiGroups: [shardwright.dev]
  resources: [inferencemodels]
  verbs: [get, list, watch]
- apiGroups: [shardwright.dev]
  resources: [inferencemodels/status]
  verbs: [patch]
# Nothing but a StatefulSet is deleted: the garbage collector follows the owner references.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get, list, watch, create, patch]
# For replicas that span nodes. Each has a StatefulSet, a NetworkPolicy and a Secret with a generated key.
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
# For adapters: their list is in a Secret, and an annotation makes a kubelet pass it on at once.
- apiGroups: [""]
  resources: [secrets, pods]
  verbs: [patch]
# Only an Event says why a StatefulSet cannot make a pod.
- apiGroups: [""]
  resources: [events]
  verbs: [list]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch, create]
# To see who holds which GPUs, and whether a rollout has room.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list, watch]
# Only those that a model names.
- apiGroups: [""]
  resources: [secrets, configmaps, serviceaccounts, persistentvolumeclaims]
  verbs: [get]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "shardwright.rules.fleet" }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get]
# Only those that a model names.
- apiGroups: [scheduling.k8s.io]
  resources: [priorityclasses]
  verbs: [get]
- apiGroups: [node.k8s.io]
  resources: [runtimeclasses]
  verbs: [get]
{{- end }}

{{- define "shardwright.rules.lease" }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "shardwright.name" . }}]
  verbs: [get, update]
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "shardwright.metadata" . | nindent 2 }}
{{ include "shardwright.grant" (dict "root" . "suffix" "models" "rules" "shardwright.rules.models" "namespace" .Values.watchNamespace) }}
{{ include "shardwright.grant" (dict "root" . "suffix" "fleet" "rules" "shardwright.rules.fleet") }}
{{ include "shardwright.grant" (dict "root" . "suffix" "lease" "rules" "shardwright.rules.lease" "namespace" .Release.Namespace) }}
