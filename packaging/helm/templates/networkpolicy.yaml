{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "smtp-pacer.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "smtp-pacer.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with an empty `from` would allow all sources. */}}
    {{- with .Values.networkPolicy.from }}
    - ports:
        - port: smtp
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if and .Values.metrics.enabled .Values.metrics.from }}
    - ports:
        - port: metrics
      from:
        {{- toYaml .Values.metrics.from | nindent 8 }}
    {{- end }}
{{- end }}
