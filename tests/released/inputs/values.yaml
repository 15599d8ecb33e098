# Every value of the chart, each away from its default.
operator:
  image: registry.example/operator:1
  replicas: 2
  resources:
    limits: {memory: 1Gi}
  nodeSelector: {pool: system}
  tolerations:
    - {key: system, operator: Exists}
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
  priorityClassName: high
  podAnnotations: {team: ml}
runtime:
  image: registry.example/runtime:1
imagePullSecrets:
  - name: registry
watchNamespace: models
hub:
  endpoint: https://mirror.example
  proxy: http://proxy.example:3128
  noProxy: internal.example
  caBundle: "-----BEGIN CERTIFICATE-----"
podMonitor:
  enabled: true
  interval: 1m
  labels: {prometheus: main}
networkPolicy:
  enabled: true
  modelNamespaces: [models, staging]
  clients:
    - podSelector: {matchLabels: {role: client}}
  scrapers:
    - podSelector: {matchLabels: {role: scraper}}
