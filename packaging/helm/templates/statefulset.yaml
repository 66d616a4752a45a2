{{- $drains := gt (int .Values.replicas) 1 -}}
{{- $secret := include "smtp-pacer.secret" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "smtp-pacer.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "smtp-pacer.name" . }}
  replicas: {{ .Values.replicas }}
  # With the default policy, a pod that cannot start due to an invalid setting would block the upgrade that fixes it.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "smtp-pacer.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "smtp-pacer.selector" . | nindent 8 }}
      annotations:
        # A configuration change restarts the pods.
        checksum/config: {{ print (include "smtp-pacer.config" .) .Values.password | sha256sum }}
        {{- if and .Values.metrics.enabled (not .Values.metrics.podMonitor.enabled) }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9525"
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The drain duration, plus a margin that exceeds stop_timeout.
      terminationGracePeriodSeconds: {{ add 60 (ternary .Values.drain.seconds 0 $drains) }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: smtp-pacer
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - name: SMTP_PACER_CONFIG
              value: /etc/smtp-pacer/config.toml
          ports:
            - name: smtp
              containerPort: 2525
            {{- if .Values.metrics.enabled }}
            - name: metrics
              containerPort: 9525
            {{- end }}
          # Allows for crash recovery, which reads the whole journal.
          startupProbe:
            exec: &health
              command: [smtp-pacer, health]
            timeoutSeconds: 15
            periodSeconds: 1
            failureThreshold: 900
          readinessProbe:
            exec: *health
            timeoutSeconds: 15
          livenessProbe:
            exec: *health
            timeoutSeconds: 15
            periodSeconds: 30
          {{- if $drains }}
          # A pod removed by a scale-down is not restarted to send its mail. A single replica skips the drain,
          # because no other replica would accept new mail meanwhile.
          lifecycle:
            preStop:
              exec:
                command: [smtp-pacer, drain, --timeout, {{ int .Values.drain.seconds }}s]
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - name: spool
              mountPath: /var/lib/smtp-pacer
            - name: config
              mountPath: /etc/smtp-pacer/config.toml
              subPath: config.toml
              readOnly: true
            {{- if $secret }}
            - name: secrets
              mountPath: /etc/smtp-pacer/secrets
              readOnly: true
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "smtp-pacer.name" . }}
        {{- if $secret }}
        - name: secrets
          secret:
            secretName: {{ $secret }}
            defaultMode: 0440
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key, $value := pick .Values "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
  # Kubernetes retains these claims when a pod is replaced or removed by a scale-down, and after an uninstall.
  volumeClaimTemplates:
    - metadata:
        name: spool
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size }}
