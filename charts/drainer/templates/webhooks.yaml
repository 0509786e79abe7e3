apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "drainer.webhooks" . | nindent 2 }}
webhooks:
  - name: pods.drainer.io
    {{- include "drainer.webhook" (list . "pods") | nindent 4 }}
    sideEffects: None
    timeoutSeconds: 5
    # To gate the containers that later webhooks add.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  {{- if .Values.ingressStatus.enabled }}
  - name: ingresses.drainer.io
    {{- include "drainer.webhook" (list . "ingresses") | nindent 4 }}
    sideEffects: None
    # Short, as one ingress controller waits for this inside its endpoint loop.
    timeoutSeconds: 2
    rules:
      - {apiGroups: [networking.k8s.io], apiVersions: [v1], resources: [ingresses, ingresses/status], operations: [UPDATE]}
    matchConditions:
      - name: has-addresses
        expression: size(oldObject.?status.?loadBalancer.?ingress.orValue([])) > 0
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "drainer.webhooks" . | nindent 2 }}
webhooks:
  - name: deletions.drainer.io
    {{- include "drainer.webhook" (list . "deletions") | nindent 4 }}
    sideEffects: NoneOnDryRun
    timeoutSeconds: 30
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
    objectSelector:
      matchExpressions:
        - {key: drainer.io/pod, operator: NotIn, values: [armed]}
    matchConditions:
      - name: first-deletion
        expression: "!has(oldObject.metadata.deletionTimestamp)"
  - name: annotations.drainer.io
    {{- include "drainer.webhook" (list . "annotations") | nindent 4 }}
    sideEffects: None
    timeoutSeconds: 3
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces, pods], operations: [CREATE, UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets, replicasets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [argoproj.io], apiVersions: ["*"], resources: [rollouts], operations: [CREATE, UPDATE]}
      - {apiGroups: [networking.k8s.io], apiVersions: [v1], resources: [ingresses], operations: [CREATE, UPDATE]}
    # Only a write that sets or changes one of drainer's annotations waits for drainer.
    matchConditions:
      - name: not-drainer-itself
        expression: request.userInfo.username != "system:serviceaccount:{{ .Release.Namespace }}:{{ include "drainer.name" . }}"
      - name: changes-an-annotation
        expression: >-
          {{- range list "" ".?spec.?template" ".?spec.?jobTemplate.?spec.?template" }}
          {{- $at := printf "%s.?metadata.?annotations.orValue({})" . }}
          object{{ $at }}.exists(key, key.lowerAscii().startsWith("drainer.io/")) &&
          (oldObject == null || object{{ $at }} != oldObject{{ $at }}) ||
          {{- end }}
          false
