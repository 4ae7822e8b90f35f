{{- if and (not .Values.existingSecret) (or .Values.collector.enabled .Values.broker.enabled) }}
{{- $name := include "fleetctl.name" . }}
{{- $fresh := dict "api-token" (randAlphaNum 48 | b64enc) }}
{{- if .Values.broker.enabled }}
{{- $host := include "fleetctl.brokerHost" . }}
{{- $authority := genCA "fleetctl" 3650 }}
{{- $broker := genSignedCert "broker" (list "127.0.0.1") (list $host) 3650 $authority }}
{{- $_ := set $fresh "ca.crt" (b64enc $authority.Cert) }}
{{- $_ := set $fresh "broker.crt" (b64enc $broker.Cert) }}
{{- $_ := set $fresh "broker.key" (b64enc $broker.Key) }}
{{- $_ := set $fresh "agent-mqtt-password" (randAlphaNum 48 | b64enc) }}
{{- $_ := set $fresh "collector-mqtt-password" (randAlphaNum 48 | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
{{- /* An upgrade keeps what the running pods already use. */}}
data: {{- merge ((lookup "v1" "Secret" .Release.Namespace $name).data | default dict) $fresh | toYaml | nindent 2 }}
{{- end }}
