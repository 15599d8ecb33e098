# No images are published: build both, push them to your registry, and give their whole references here.
operator:
  image: localhost/shardwright-operator:0.1.0
  # One leads, and the others stand by.
  replicas: 1
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  # Each field replaces the chart's: user and group 65532, or on OpenShift none.
  podSecurityContext: {}

runtime:
  # What the pods of new and edited models run. Models that are running keep their image.
  image: localhost/shardwright-runtime:0.1.0

# One URL for all models that have `spec.gateway`. It runs the operator's image.
gateway:
  enabled: false
  replicas: 2
  service:
    type: ClusterIP
    annotations: {}
  # Of each replica: maxConnections (10000), bodyMemoryMib (256), maxWaiting (1024) and waitSeconds (600).
  limits: {}
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podSecurityContext: {}

# As in a pod, for both images. Each namespace with models needs Secrets of these names too.
imagePullSecrets: []

# The processors that both images are built for: amd64, arm64 or both. Empty: that of the operator's own node.
imageArchitectures: []

# Serve only this namespace. Empty: all.
watchNamespace: ""

hub:
  # The Hugging Face hub or a mirror of it. The operator and the model pods must both reach it.
  endpoint: https://huggingface.co
  # An HTTP proxy on the way there, and the hosts to reach without it, as in NO_PROXY.
  # Model pods get this and the endpoint without any user or password in them.
  proxy: ""
  noProxy: ""
  # PEM certificates to trust beside the images' own: --set-file hub.caBundle=ca.pem
  caBundle: ""

rbac:
  # Lets the built-in role `view` read models, and `edit` and `admin` also write and scale them.
  aggregate: true

# A ValidatingAdmissionPolicy: only those who may create pods or Deployments in a namespace may set or change the
# fields by which a model's pod could run other code, act as someone else or be published.
admissionPolicy:
  enabled: false
  # Fields of the spec. Empty: runtimeImage, serviceAccountName, env, podSecurityContext, securityContext,
  # runtimeClassName, podLabels, podAnnotations, serviceAnnotations and gateway.
  fields: []

# The alerts of files/alerts.yaml, for the Prometheus Operator. Turn it on in one release of a cluster.
prometheusRule:
  enabled: false
  # Those by which your Prometheus selects PrometheusRules.
  labels: {}

# Has the Prometheus Operator scrape the operator, the gateway and all model pods.
podMonitor:
  enabled: false
  interval: 15s
  # Those by which your Prometheus selects PodMonitors.
  labels: {}

# Closes the operator, the gateway, and the model pods of some namespaces, to all but the peers named here.
# The operator and the gateway may always reach the model pods, and the gateway the operator.
networkPolicy:
  enabled: false
  # Default: watchNamespace, if that is set.
  modelNamespaces: []
  # NetworkPolicyPeers that may call the models.
  clients:
    - podSelector: {}
  # Those that may call the gateway, and so every model that it offers.
  gatewayClients:
    - namespaceSelector: {}
  # Those that may scrape the operator, the gateway and the models.
  scrapers: []
