apiVersion: v2
name: shardwright
description: Serves language models, sharded over as many GPUs as they need
type: application
version: 0.1.0
appVersion: 0.1.0
# Model pods use the `sleep` lifecycle action.
kubeVersion: ">=1.30.0-0"
