{{- $name := include "drainer.name" . }}
{{- $labels := include "drainer.labels" . | fromYaml }}
{{- /* The files select on job="drainer". The operator names the job after the Service. */}}
{{- $job := printf "job=%q, namespace=%q" $name .Release.Namespace }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "drainer.selector" $ | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .interval | quote }}}
{{- end }}
{{- end }}
{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
{{- $off := .disabled }}
{{- if eq $.Values.mode "observe" }}
{{- $off = append $off "DrainerPodsUnarmed" }}
{{- end }}
{{- $group := $.Files.Get "files/alerts.yaml" | replace "job=\"drainer\"" $job | fromYaml | dig "groups" list | first }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if not (has .alert $off) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
spec:
  groups: {{- dict "name" $name "rules" $rules | list | toYaml | nindent 4 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
data:
  {{ $name }}.json: | {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
