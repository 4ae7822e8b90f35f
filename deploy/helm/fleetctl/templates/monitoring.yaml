{{- if .Values.collector.enabled }}
{{- $name := include "fleetctl.name" . }}
{{- $rules := .Files.Get "files/prometheus-rules.yaml" }}
{{- with .Values.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}, labels: {{ toJson .labels }}}
spec:
  selector:
    matchLabels: {{- include "fleetctl.selector" (list $ "collector") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      authorization:
        credentials: {name: {{ include "fleetctl.secret" $ }}, key: api-token}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}, labels: {{ toJson .labels }}}
spec: {{ fromYaml $rules | toJson }}
{{- end }}
{{- end }}
{{- if .Values.prometheusRules.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}-rules, namespace: {{ quote .Release.Namespace }}, labels: {{ toJson .Values.prometheusRules.labels }}}
data:
  fleetctl.yaml: {{ toJson $rules }}
{{- end }}
{{- if .Values.dashboards.enabled }}
{{- $currency := .Values.collector.config.currency | default "USD" | upper }}
{{- $unit := eq $currency "USD" | ternary "currencyUSD" (printf "currency:%s " $currency) }}
{{- $database := dig "influxdb" "database" "fleet" .Values.collector.config | toJson | printf ": %s" }}
{{- range $path, $text := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-{{ base $path | trimSuffix ".json" | replace "fleet-" "dashboard-" }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson $.Values.dashboards.labels }}
data:
  {{ base $path }}: {{ toString $text | replace "currencyUSD" $unit | replace ": \"fleet\"" $database | toJson }}
{{- end }}
{{- end }}
{{- end }}
