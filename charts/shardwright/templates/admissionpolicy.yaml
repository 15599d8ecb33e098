{{- if (.Values.admissionPolicy).enabled }}
{{- $name := printf "%s-%s-pod-fields" .Release.Name .Release.Namespace }}
{{- /* Labels and annotations make other controllers add containers, secrets and identities, or publish the Service. */}}
{{- $fields := .Values.admissionPolicy.fields | default (list
  "runtimeImage" "serviceAccountName" "env" "podSecurityContext" "securityContext" "runtimeClassName"
  "podLabels" "podAnnotations" "serviceAnnotations" "gateway") }}
{{- $schema := (first (.Files.Get "files/inferencemodel.yaml" | fromYaml).spec.versions).schema.openAPIV3Schema }}
{{- range $fields }}
{{- if not (hasKey $schema.properties.spec.properties .) }}
{{- fail (printf "admissionPolicy.fields: an InferenceModel's spec has no field %q" .) }}
{{- end }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "shardwright.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [shardwright.dev]
        apiVersions: ["*"]
        resources: [inferencemodels]
        operations: [CREATE, UPDATE]
  variables:
    - name: after
      expression: dyn(object.spec)
    - name: before
      expression: "oldObject == null ? dyn({}) : dyn(oldObject.spec)"
    # An empty list or map, as templates often leave them, is the same as none. But `gateway: {}` turns the gateway on.
    - name: changed
      expression: >-
        {{ toJson $fields }}.filter(field,
          variables.after[?field] != variables.before[?field] &&
          [variables.after, variables.before].exists(spec, field in spec &&
            (field in ['gateway', 'lora'] || !(spec[field] in [dyn([]), dyn({})]))))
  validations:
    - expression: >-
        size(variables.changed) == 0 ||
        authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed() ||
        authorizer.group('apps').resource('deployments').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      messageExpression: >-
        'only those who may create pods in this namespace may set, change or remove spec.' +
        variables.changed.join(', spec.')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "shardwright.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- with .Values.watchNamespace }}
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ quote . }}
  {{- end }}
{{- end }}
