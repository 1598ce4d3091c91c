{{/*
The operator's settings, with a listening address that probes can reach and with leader election.
We edit the text, because parsing and writing it again would lose the order of backends and flavors.
*/}}
{{- define "provisioner.settings" -}}
{{- $text := required "give the settings with --set-file settings=provisioner.toml" .Values.settings -}}
{{- $text = $text | trimPrefix "\ufeff" | replace "\r\n" "\n" -}}
{{- $given := fromToml $text -}}
{{- if $given.Error -}}
  {{- fail (print "the settings are not valid TOML: " $given.Error "; give the file with --set-file, and try it with `provisioner check --offline`") -}}
{{- end -}}
{{- $service := $given.service | default dict -}}
{{- $added := "" -}}

{{- if hasKey $service "listen" -}}
  {{- $text = regexReplaceAll `(\blisten\s*=\s*["']\s*)(127\.0\.0\.1|localhost):` $text "${1}0.0.0.0:" -}}
{{- else -}}
  {{- $added = "\nlisten = \"0.0.0.0:9410\"" -}}
{{- end -}}

{{- $holder := $service.leader_election -}}
{{- if not $holder -}}
  {{- range $inCluster := list true false -}}
    {{- range $name, $backend := $given.backends -}}
      {{- $type := $backend.type | default "" | trim | lower -}}
      {{- $here := and (eq $type "kubernetes") (not $backend.kubeconfig) -}}
      {{- if and (not $holder) (has $type (list "kubernetes" "eks")) (eq $here $inCluster) -}}
        {{- $holder = $name -}}
        {{- $added = printf "%s\nleader_election = %q" $added $name -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and (not $holder) (gt (int .Values.replicas) 1) -}}
  {{- fail "replicas elect their leader on a Kubernetes backend, and the settings have none; add --set replicas=1" -}}
{{- end -}}

{{- if hasKey $given "service" -}}
  {{- $text = regexReplaceAll `(?m)^[ \t]*\[[ \t]*service[ \t]*\].*$` $text (print "${0}" $added) -}}
{{- else -}}
  {{- $text = print $text "\n\n[service]" $added "\n" -}}
{{- end -}}
{{- $final := (fromToml $text).service | default dict -}}
{{- if not (and (regexMatch `^\s*(0\.0\.0\.0|\[::\]):\d+\s*$` (toString $final.listen)) (eq (empty $holder) (empty $final.leader_election))) -}}
  {{- fail "begin a table with the line [service] in the settings, and leave `listen` out or set it to \"0.0.0.0:9410\"" -}}
{{- end -}}
{{- $text -}}
{{- end -}}
