apiVersion: v1
kind: Service
metadata: {{- include "provisioner.metadata" . | nindent 2 }}
spec:
  selector: {{- include "provisioner.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 9410, targetPort: http}
  # The status page is needed most when the pool or the backends cannot be read.
  publishNotReadyAddresses: true
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "provisioner.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "provisioner.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "provisioner.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      # The alerts need one `job` label for each service, and releases in two namespaces may share a name.
      relabelings:
        - {targetLabel: job, replacement: {{ .Release.Namespace }}/{{ include "provisioner.name" . }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "provisioner.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "provisioner.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "provisioner.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "provisioner.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  {{- /* A rule with an empty `from` would admit everybody. */}}
  {{- with .Values.networkPolicy.from }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {port: http}
  {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
