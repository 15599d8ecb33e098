{{- /*
A template, because Helm never upgrades what is in a chart's crds/ folder.
A definition that something else installed is left to it.
*/}}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "inferencemodels.shardwright.dev" }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $live }}
{{- if or (not $live) (and (eq $release .Release.Name) (eq $namespace .Release.Namespace)) }}
{{ .Files.Get "files/inferencemodel.yaml" }}
{{- end }}
