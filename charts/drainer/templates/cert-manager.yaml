{{- if .Values.certificates.certManager }}
{{- /*
The serving certificate comes from a CA of its own, which outlasts it and keeps its key. A renewal then
leaves the webhooks' bundle as it is, and no admission fails while cainjector catches up.
*/}}
{{- $name := include "drainer.name" . }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-root
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "drainer.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "drainer.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  secretName: {{ $name }}-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "drainer.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  ca: {secretName: {{ $name }}-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "drainer.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  secretName: {{ $name }}-tls
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  usages: [digital signature, server auth]
  {{- /* Go's durations have no spaces or capitals, and always a unit. */}}
  {{- $lifetime := .Values.certificates.lifetime }}
  {{- $lifetime = kindIs "string" $lifetime | ternary $lifetime (int64 $lifetime) | toString | nospace | lower }}
  duration: {{ $lifetime }}{{ if regexMatch "[0-9]$" $lifetime }}s{{ end }}
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {kind: Issuer, name: {{ $name }}}
{{- end }}
