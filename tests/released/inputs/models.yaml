# What a release's operator is given while its fixtures are recorded. tests/cluster/released/stage.rs has the nodes.
apiVersion: v1
kind: List
items:
  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: cpu}
    spec:
      model: {huggingFace: {repo: released/tiny}}
      device: cpu

  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: volume}
    spec:
      model: {volume: {claimName: models, path: tiny}}
      device: cpu
      shards: 2

  # Its first pod finds a smaller GPU than was planned, so it is planned again on two.
  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: measured}
    spec:
      model: {huggingFace: {repo: released/tiny}}
      gpu: {type: A10G}
      memoryFraction: 0.27
      maxContextTokens: 64
      minConcurrentSequences: 65536
      batch: {maxTokens: 16, maxSequences: 4}
      env:
        - {name: GPUSIM_DEVICES, value: 2xA10G}
        - {name: GPUSIM_FAULT, value: "smaller:0:6000"}

  # Its context is the longest that fits, and so depends on how sliding-window layers are sized.
  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: sliding}
    spec:
      model: {huggingFace: {repo: released/gemma-3-4b}}
      gpu: {type: L4}

  # The default size of its step differs between releases.
  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: experts}
    spec:
      model: {huggingFace: {repo: released/mixtral-8x7b}}
      gpu: {type: H100}

  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: dra}
    spec:
      model: {huggingFace: {repo: released/llama-2-70b}}
      nodeSelector: {kubernetes.io/hostname: dra}

  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: rejected}
    spec:
      model: {huggingFace: {repo: released/llama-2-70b}}
      gpu: {type: L4}
      shards: 1

  # It is then edited so that it cannot fit, which leaves its first plan in force.
  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata: {name: edited}
    spec:
      model: {huggingFace: {repo: released/gemma-3-4b}}
      gpu: {type: L4}
      maxContextTokens: 4096

  - apiVersion: shardwright.dev/v1alpha1
    kind: InferenceModel
    metadata:
      name: every-field
      annotations: {shardwright.dev/replan: "1"}
    spec:
      model:
        huggingFace:
          repo: released/llama-3.1-8b
          revision: main
          tokenSecretRef: {name: keys, key: hub, optional: true}
          cache: {claimName: cache}
      device: cuda
      replicas: 1
      shards: 2
      memoryFraction: 0.85
      maxContextTokens: 16384
      minConcurrentSequences: 4
      quantization: int8
      kvCacheDtype: fp8
      batch: {maxTokens: 1024, maxSequences: 64}
      servedModelNames: [llama, org/llama-3.1]
      gpu: {type: H100, perNode: 8, memory: 80Gi}
      apiKeySecretRef: {name: keys, key: api}
      rollout: {maxSurge: 50%, maxUnavailable: 0, drainSeconds: 30}
      runtimeImage: localhost/shardwright-runtime:pinned
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {key: dedicated, operator: Exists}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: spot, operator: DoesNotExist}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
      resources:
        requests: {cpu: "0.5"}
        limits: {memory: 32Gi}
      env:
        - {name: RUST_LOG, value: debug}
      podLabels: {team: ml}
      podAnnotations: {owner: ml}
      serviceAccountName: default
      priorityClassName: released
      runtimeClassName: released
      imagePullSecrets:
        - name: registry
