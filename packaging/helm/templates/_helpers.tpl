{{- define "smtp-pacer.name" -}}
{{- ternary .Release.Name (printf "%s-smtp-pacer" .Release.Name) (contains "smtp-pacer" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "smtp-pacer.selector" -}}
app.kubernetes.io/name: smtp-pacer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "smtp-pacer.metadata" -}}
name: {{ include "smtp-pacer.name" . }}
labels:
  {{- include "smtp-pacer.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The name of the Secret, if there is one. */}}
{{- define "smtp-pacer.secret" -}}
{{- if .Values.password }}{{ include "smtp-pacer.name" . }}{{ else }}{{ .Values.existingSecret }}{{ end -}}
{{- end -}}

{{/* Renders one value as inline TOML. Helm's toToml would write the integer 4 as 4.0. */}}
{{- define "smtp-pacer.toml" -}}
{{- if kindIs "map" . -}}
{ {{ range $at, $key := keys . | sortAlpha }}{{ if $at }}, {{ end }}{{ toJson $key }} = {{ include "smtp-pacer.toml" (get $ $key) }}{{ end }} }
{{- else if kindIs "slice" . -}}
[{{ range $at, $item := . }}{{ if $at }}, {{ end }}{{ include "smtp-pacer.toml" $item }}{{ end }}]
{{- else -}}
{{ toRawJson . }}
{{- end -}}
{{- end -}}

{{- define "smtp-pacer.config" -}}
{{- $upstream := deepCopy .Values.upstream -}}
{{- if not (or $upstream.provider $upstream.address) -}}
{{- fail "set upstream.provider or upstream.address" -}}
{{- end -}}
{{- if and (gt (int .Values.replicas) 1) (not .Values.shared.url) -}}
{{- fail "more than one replica needs shared.url, or each replica would use the whole quota" -}}
{{- end -}}
{{- if and .Values.password .Values.existingSecret -}}
{{- fail "set password or existingSecret, not both" -}}
{{- end -}}
{{- if hasKey .Values.config "spool" -}}
{{- fail "remove config.spool: the chart stores the spool on its volume" -}}
{{- end -}}
{{- if and (include "smtp-pacer.secret" .) (or $upstream.provider $upstream.username) (not (or $upstream.password_file $upstream.oauth)) -}}
{{- $_ := set $upstream "password_file" "secrets/password" -}}
{{- end -}}

{{- $listen := merge (dict "address" "0.0.0.0:2525") (deepCopy .Values.listen) -}}
{{- if not (or $listen.networks $listen.logins $listen.logins_file) -}}
{{- $_ := set $listen "networks" (list "127.0.0.0/8" "10.0.0.0/8" "100.64.0.0/10" "172.16.0.0/12" "192.168.0.0/16") -}}
{{- end -}}

{{- $config := deepCopy .Values.config -}}
{{- $_ := set $config "spool" "/var/lib/smtp-pacer/spool" -}}
{{- $_ := set $config "upstream" (prepend (default list $config.upstream) $upstream) -}}
{{- $_ := set $config "listen" (prepend (default list $config.listen) $listen) -}}
{{- with .Values.shared }}{{ $_ := set $config "shared" . }}{{ end -}}
{{- if .Values.metrics.enabled -}}
{{- $_ := set $config "metrics" (merge (dict "address" "0.0.0.0:9525") (deepCopy .Values.metrics.settings)) -}}
{{- end -}}
{{- range $key, $value := $config }}
{{ $key }} = {{ include "smtp-pacer.toml" $value }}
{{- end }}
{{- end -}}
