apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shardwright.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "shardwright.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two operators must not overlap.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "shardwright.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardwright.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "shardwright.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ required "operator.image is needed" .Values.operator.image | quote }}
          env:
            - name: SHARDWRIGHT_RUNTIME_IMAGE
              value: {{ required "runtime.image is needed" .Values.runtime.image | quote }}
            - name: HF_ENDPOINT
              value: {{ required "hub.endpoint is needed" .Values.hub.endpoint | quote }}
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
