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
      {{- include "shardwright.pod" (dict "root" . "values" .Values.operator) | nindent 6 }}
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
            {{- with .Values.imageArchitectures }}
            - --image-architectures={{ join "," . }}
            {{- end }}
            {{- if (.Values.gateway).enabled }}
            - --gateway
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
          {{- include "shardwright.container" . | nindent 10 }}
