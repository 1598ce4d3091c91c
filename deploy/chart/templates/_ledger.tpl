{{/*
Where the ledger is: "postgresql", "volume", or "pod" if it ends with its pod.
*/}}
{{- define "provisioner.ledger" -}}
{{- $settings := fromToml (include "provisioner.settings" .) -}}
{{- $database := $settings.service.database | default "" | toString | trim -}}
{{- $persistent := (.Values.persistence | default dict).enabled -}}
{{- $isFile := not (or (regexMatch `^postgres(ql)?://` $database) (has $database (list "" "memory" ":memory:"))) -}}
{{- $remedy := "set database = \"postgresql://...\" in [service], or add --set replicas=1,persistence.enabled=true" -}}

{{- if regexMatch `(?is)://.*:.*@|password\s*=` $database -}}
  {{- fail "`database` must not hold a password; put that in one of `secrets`, and set `database_password_file`" -}}
{{- else if and (or $persistent $isFile) (gt (int .Values.replicas) 1) -}}
  {{- fail (print "replicas cannot share an SQLite ledger; " $remedy) -}}
{{- else if and $isFile (not (hasPrefix "/var/lib/pilot-provisioner/" $database)) -}}
  {{- fail "the pod can keep an SQLite ledger only in /var/lib/pilot-provisioner/; leave `database` out" -}}
{{- else if hasPrefix "postgres" $database -}}
  postgresql
{{- else if and $persistent (or $isFile (not $database)) -}}
  volume
{{- else -}}
  {{- range $name, $backend := $settings.backends -}}
    {{- if $backend.budget -}}
      {{- fail (print "a new pod would forget what the budget of " $name " has spent; " $remedy) -}}
    {{- end -}}
  {{- end -}}
  pod
{{- end -}}
{{- end -}}
