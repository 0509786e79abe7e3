{{- $name := include "drainer.name" . }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "drainer.metadata" $ | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{- include "drainer.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Any pod may have a gate, and one on the host's network matches no selector.
    - ports: [{port: 8080}]
    - ports: [{port: 8443}]
      {{- with .apiServerCIDRs }}
      from:
        # `drainer doctor`, run in the pod, calls the webhook.
        - podSelector:
            matchLabels: {{- include "drainer.selector" $ | nindent 14 }}
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    - ports: [{port: 9090}]
      from:
        - podSelector:
            matchLabels: {{- include "drainer.selector" $ | nindent 14 }}
        {{- range .apiServerCIDRs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
        {{- with .metricsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- range uniq .gateEgressNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-gate
  namespace: {{ quote . }}
  labels: {{- include "drainer.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {drainer.io/pod: armed}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 8080}]
      to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{- include "drainer.selector" $ | nindent 14 }}
{{- end }}
{{- end }}
