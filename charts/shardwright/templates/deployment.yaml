{{- $security := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /* OpenShift gives each pod ids from its namespace's range, and refuses any others. */}}
{{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- $security = merge $security (dict "runAsUser" 65532 "runAsGroup" 65532) }}
{{- end }}
{{- $placement := pick .Values.operator "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- $architectures := .Values.imageArchitectures | default list }}
{{- if eq (len $architectures) 1 }}
{{- $_ := set $placement "nodeSelector" (merge (dict) ($placement.nodeSelector | default dict) (dict "kubernetes.io/arch" (first $architectures))) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "shardwright.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "shardwright.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardwright.labels" . | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "shardwright.name" . }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field, $value := $placement }}
      {{- with $value }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      securityContext: {{- mergeOverwrite $security (.Values.operator.podSecurityContext | default dict) | toYaml | nindent 8 }}
      containers:
        - name: operator
          image: {{ .Values.operator.image | quote }}
          args:
            - "--listen=[::]:8080"
            - --lease={{ include "shardwright.name" . }}
            {{- with .Values.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            {{- with $architectures }}
            - --image-architectures={{ join "," . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- $images := dict "SHARDWRIGHT_OPERATOR_IMAGE" .Values.operator.image "SHARDWRIGHT_RUNTIME_IMAGE" .Values.runtime.image }}
            {{- $hub := dict "HF_ENDPOINT" .Values.hub.endpoint "SHARDWRIGHT_HUB_CA" .Values.hub.caBundle }}
            {{- $proxy := dict "HTTP_PROXY" .Values.hub.proxy "HTTPS_PROXY" .Values.hub.proxy "NO_PROXY" .Values.hub.noProxy }}
            {{- range $name, $value := merge $images $hub $proxy }}
            {{- with $value }}
            - name: {{ $name }}
              value: {{ quote . }}
            {{- end }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
