{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "provisioner.account" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "provisioner.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
{{- end }}

{{- define "provisioner.grant" }}
{{- range $kind := list .kind (print .kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "provisioner.labels" $.root | nindent 4 }}
{{- if eq $kind $.kind }}
rules: {{- $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $.kind }}, name: {{ $.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "provisioner.account" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- /* A test keeps these rules equal to those of deploy/rbac.yaml and deploy/rbac-cluster.yaml. */}}
{{- define "provisioner.rules" -}}
- {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, delete, patch]}
- {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, watch, delete]}
- {apiGroups: [""], resources: [events, resourcequotas], verbs: [list]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
- {apiGroups: [""], resources: [secrets], resourceNames: {{ uniq . | toJson }}, verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, get, update]}
{{- end }}
{{- $clusterRules := `- {apiGroups: [""], resources: [nodes], verbs: [list]}` }}

{{- if .Values.rbac.create }}
{{- $secrets := dict }}
{{- $readNodes := .Values.rbac.readNodes }}
{{- range (include "provisioner.settings" . | fromToml).backends }}
  {{- if and (eq (.type | default "" | trim | lower) "kubernetes") (not .kubeconfig) }}
    {{- $namespace := .namespace | default $.Release.Namespace | trim }}
    {{- $secret := .token_secret | default "pilot-token" | trim }}
    {{- $_ := set $secrets $namespace (append (get $secrets $namespace | default list) $secret) }}
    {{- $readNodes = or $readNodes .discover }}
  {{- end }}
{{- end }}
{{- /* Releases of one name in two namespaces must not share a role. */}}
{{- $name := print (include "provisioner.name" .) "." .Release.Namespace }}
{{- range $namespace, $names := $secrets }}
{{- include "provisioner.grant" (dict "root" $ "kind" "Role" "name" $name "namespace" $namespace "rules" (include "provisioner.rules" $names)) }}
{{- end }}
{{- if $readNodes }}
{{- include "provisioner.grant" (dict "root" $ "kind" "ClusterRole" "name" $name "rules" $clusterRules) }}
{{- end }}
{{- end }}
