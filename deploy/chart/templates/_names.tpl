{{- define "provisioner.name" -}}
{{- contains "provisioner" .Release.Name | ternary .Release.Name (print .Release.Name "-provisioner") | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "provisioner.account" -}}
{{- .Values.serviceAccount.name | default (include "provisioner.name" .) -}}
{{- end -}}

{{- define "provisioner.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "provisioner.labels" -}}
{{ include "provisioner.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "provisioner.metadata" -}}
name: {{ include "provisioner.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "provisioner.labels" . | nindent 2 }}
{{- end -}}
