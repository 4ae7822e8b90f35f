{{/* The start of every name. It holds "fleetctl", by which the alerting rules know the job. */}}
{{- define "fleetctl.name" -}}
{{- $release := .Release.Name | trunc 32 | trimSuffix "-" -}}
{{- contains "fleetctl" $release | ternary $release (printf "%s-fleetctl" $release) -}}
{{- end }}

{{- define "fleetctl.secret" -}}
{{- .Values.existingSecret | default (include "fleetctl.name" .) -}}
{{- end }}

{{- define "fleetctl.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) -}}
{{- end }}

{{- define "fleetctl.brokerHost" -}}
{{- printf "%s-broker.%s.svc" (include "fleetctl.name" .) .Release.Namespace -}}
{{- end }}

{{/* Helm reads every number as a float, and a label of 4711 must not become 4711.0. */}}
{{- define "fleetctl.toml" -}}
{{- $text := toToml . -}}
{{- range regexFindAll " = -?([0-9]+\\.0|[0-9.]+e\\+[0-9]+)\n" $text -1 -}}
{{- $text = replace . (trimPrefix " = " . | trim | float64 | printf " = %.0f\n") $text -}}
{{- end -}}
{{- $text -}}
{{- end }}

{{/* The templates below take a list: the root, and "agent", "collector" or "broker". */}}

{{- define "fleetctl.selector" -}}
app.kubernetes.io/name: fleetctl
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fleetctl.metadata" -}}
name: {{ include "fleetctl.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "fleetctl.selector" . | nindent 2 }}
{{- end }}

{{/* What every pod has. A release named "fleet" would get FLEET_ variables from service links. */}}
{{- define "fleetctl.pod" -}}
{{- $root := first . -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
{{ pick (get $root.Values (last .)) "priorityClassName" "nodeSelector" "affinity" "tolerations" | toYaml }}
{{- end }}

{{- define "fleetctl.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A daemon's login to the chart's broker, as part of its configuration. */}}
{{- define "fleetctl.mqtt" -}}
{{- if (first .).Values.broker.enabled -}}
mqtt:
  url: mqtts://{{ include "fleetctl.brokerHost" (first .) }}:8883
  username: fleetctl-{{ last . }}
  password_file: $CREDENTIALS_DIRECTORY/{{ last . }}-mqtt-password
  ca_file: $CREDENTIALS_DIRECTORY/broker-ca.crt
{{- end -}}
{{- end }}

{{/* The volumes that both daemons have. Each is given only its own keys of the Secret. */}}
{{- define "fleetctl.volumes" -}}
{{- $root := first . -}}
{{- $own := get $root.Values (last .) -}}
{{- $keys := dict -}}
{{- if eq (last .) "collector" }}{{ $_ := set $keys "api-token" "api-token" }}{{ end -}}
{{- if $root.Values.broker.enabled -}}
{{- $password := printf "%s-mqtt-password" (last .) -}}
{{- $_ := merge $keys (dict $password $password "ca.crt" "broker-ca.crt") -}}
{{- end -}}
- name: config
  configMap: {name: {{ include "fleetctl.name" $root }}-{{ last . }}}
- name: credentials
  projected:
    defaultMode: 0440
    sources:
      {{- if $keys }}
      - secret:
          name: {{ include "fleetctl.secret" $root }}
          items:
            {{- range $key, $path := $keys }}
            - {key: {{ $key }}, path: {{ $path }}}
            {{- end }}
      {{- end }}
      {{- with $own.credentials }}
      - secret: {name: {{ quote . }}}
      {{- end }}
- name: tmp
  emptyDir: {}
{{- with $own.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "fleetctl.volumeMounts" -}}
- {name: config, mountPath: /etc/fleetctl, readOnly: true}
- {name: credentials, mountPath: /run/credentials, readOnly: true}
- {name: state, mountPath: /var/lib/fleetctl-{{ last . }}}
- {name: tmp, mountPath: /tmp}
{{- with (get (first .).Values (last .)).volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}
