{{- $persistence := .Values.persistence | default dict -}}
{{- if and (eq (include "provisioner.ledger" .) "volume") (not $persistence.existingClaim) -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "provisioner.metadata" . | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}  # the ledger outlives `helm uninstall`
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ $persistence.size | default "4Gi" | quote }}}
  {{- with $persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
