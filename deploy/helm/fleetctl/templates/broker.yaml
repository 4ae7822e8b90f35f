{{- if .Values.broker.enabled }}
{{- $it := list . "broker" }}
{{- /* The shipped configuration, with passwords in place of client certificates. */}}
{{- $conf := .Files.Get "files/mosquitto.conf" }}
{{- $conf = regexReplaceAll "(?m)^(#.*|require_certificate .*|use_identity_as_username .*|acl_file .*)?\n" $conf "" }}
{{- $conf = print $conf "password_file /tmp/passwords\nacl_file /etc/fleetctl/mosquitto.acl\n" }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
data:
  mosquitto.conf: {{ toJson $conf }}
  mosquitto.acl: |
    user fleetctl-agent
    topic write fleet/+/+/samples
    topic write fleet/+/+/presence
    topic read fleet/+/+/acks

    user fleetctl-collector
    topic read fleet/+/+/samples
    topic read fleet/+/+/presence
    topic write fleet/+/+/acks
---
apiVersion: v1
kind: Service
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "fleetctl.selector" $it | nindent 4 }}
  ports:
    - {name: mqtts, port: 8883, targetPort: mqtts}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
spec:
  # It stores nothing, since agents send again what the collector has not acknowledged.
  # Two at once would not share their clients.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "fleetctl.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fleetctl.selector" $it | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $conf }}
    spec:
      {{- include "fleetctl.pod" $it | nindent 6 }}
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1883, runAsGroup: 1883, fsGroup: 1883}
      containers:
        - name: broker
          image: {{ quote .Values.broker.image }}
          command:
            - sh
            - -ec
            - |
              umask 077
              for name in agent collector; do
                echo "fleetctl-$name:`cat /etc/mosquitto/certs/$name-mqtt-password`"
              done > /tmp/passwords
              mosquitto_passwd -U /tmp/passwords
              exec mosquitto -c /etc/fleetctl/mosquitto.conf
          ports:
            - {name: mqtts, containerPort: 8883}
          securityContext: {{- include "fleetctl.unprivileged" . | nindent 12 }}
          readinessProbe:
            tcpSocket: {port: mqtts}
          livenessProbe:
            tcpSocket: {port: mqtts}
            periodSeconds: 60
          resources: {{ toJson .Values.broker.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/fleetctl, readOnly: true}
            - {name: credentials, mountPath: /etc/mosquitto/certs, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ include "fleetctl.name" . }}-broker}
        - name: credentials
          secret:
            secretName: {{ include "fleetctl.secret" . }}
            defaultMode: 0440
            items:
              {{- range list "ca.crt" "broker.crt" "broker.key" "agent-mqtt-password" "collector-mqtt-password" }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        - name: tmp
          emptyDir: {}
{{- end }}
