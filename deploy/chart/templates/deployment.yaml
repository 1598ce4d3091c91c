{{- $text := include "provisioner.settings" . -}}
{{- $service := (fromToml $text).service -}}
{{- $hasVolume := eq (include "provisioner.ledger" .) "volume" -}}
{{- $env := list (dict "name" "STATE_DIRECTORY" "value" "/var/lib/pilot-provisioner") -}}
{{- /* A long report sorts more than /tmp holds. */ -}}
{{- $env = append $env (dict "name" "SQLITE_TMPDIR" "value" "/var/lib/pilot-provisioner") -}}
{{- if $hasVolume -}}
  {{- $env = append $env (dict "name" "PROVISIONER_REPLICAS" "value" "1") -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "provisioner.metadata" . | nindent 2 }}
data: {{- dict "provisioner.toml" $text | toYaml | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "provisioner.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if and $service.leader_election (not $hasVolume) }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- else }}
    type: Recreate  # with no lease, or with one volume, two pods must never run together
    {{- end }}
  selector:
    matchLabels: {{- include "provisioner.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "provisioner.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/settings" (sha256sum $text)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "provisioner.account" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.clusterAssignsUid }}
        runAsUser: 10000
        runAsGroup: 10000
        fsGroup: 10000
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: provisioner
          image: {{ required "name an image built from images/provisioner with --set image=NAME:TAG" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [run{{ if .Values.dryRun }}, --dry-run{{ end }}]
          env: {{- concat $env (.Values.env | default list) | toYaml | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ $service.listen | splitList ":" | last | trim }}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            # Mount the whole directory, so that the kubelet updates rotated tokens.
            - {name: settings, mountPath: /etc/pilot-provisioner, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /var/lib/pilot-provisioner}
      volumes:
        - name: settings
          projected:
            defaultMode: 288  # 0440
            sources:
              - configMap: {name: {{ include "provisioner.name" . }}}
              {{- range .Values.secrets }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}  # it holds a copy of the token
        - name: state
          {{- if $hasVolume }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "provisioner.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "provisioner.selector" . | nindent 20 }}
        {{- end }}
