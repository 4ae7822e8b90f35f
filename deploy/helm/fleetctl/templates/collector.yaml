{{- if .Values.collector.enabled }}
{{- $collector := .Values.collector }}
{{- $it := list . "collector" }}
{{- $config := include "fleetctl.mqtt" $it | fromYaml }}
{{- $_ := set $config "state_dir" "/var/lib/fleetctl-collector" }}
{{- $_ := set $config "listen" "0.0.0.0:9470" }}
{{- $_ := set $config "token_file" "$CREDENTIALS_DIRECTORY/api-token" }}
{{- range $file, $_ := $collector.files }}
{{- $key := trimSuffix (ext $file) $file }}
{{- if has $key (list "prices" "capacity" "hosts" "racks" "sites" "mappings" "budgets" "sharing" "splits" "api_prices" "catalogue" "rules") }}
{{- $_ := set $config $key $file }}
{{- end }}
{{- end }}
{{- $config = mergeOverwrite $config $collector.config }}
{{- if not (or (dig "mqtt" "url" "" $config) (dig "prometheus" "url" "" $config)) }}
{{- fail "the collector has no source; set collector.config.prometheus.url or collector.config.mqtt.url, or broker.enabled=true" }}
{{- end }}
{{- $data := merge (dict "collector.toml" (include "fleetctl.toml" $config)) $collector.files }}
{{- $scheme := dig "http" "cert_file" "" $config | empty | ternary "HTTP" "HTTPS" }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
data: {{- toYaml $data | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "fleetctl.selector" $it | nindent 4 }}
  # A collector that has lost its broker is not ready, and still answers for the past.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 9470, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
spec:
  replicas: 1  # a ledger has one writer
  serviceName: {{ include "fleetctl.name" . }}-collector
  # Under the default policy, a pod that a bad configuration keeps unready is never replaced.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "fleetctl.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fleetctl.selector" $it | nindent 8 }}
      annotations:
        checksum/config: {{ toJson $data | sha256sum }}
    spec:
      {{- include "fleetctl.pod" $it | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, runAsUser: 9470, runAsGroup: 9470, fsGroup: 9470}
      containers:
        - name: collector
          image: {{ include "fleetctl.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [collector, run, --config, /etc/fleetctl/collector.toml]
          env:
            - {name: CREDENTIALS_DIRECTORY, value: /run/credentials}
            {{- with $collector.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: {{ splitList ":" $config.listen | last }}}
          securityContext: {{- include "fleetctl.unprivileged" . | nindent 12 }}
          startupProbe:  # an hour, since the port opens after any upgrade of the ledger
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            failureThreshold: 720
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson $collector.resources }}
          volumeMounts: {{- include "fleetctl.volumeMounts" $it | nindent 12 }}
      volumes: {{- include "fleetctl.volumes" $it | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $collector.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $collector.storage.size }}}
{{- end }}
