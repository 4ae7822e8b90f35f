{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}
{{- $it := list . "agent" }}
{{- $name := printf "%s-agent" (include "fleetctl.name" .) }}
{{- $config := include "fleetctl.mqtt" $it | fromYaml }}
{{- $_ := set $config "state_dir" "/var/lib/fleetctl-agent" }}
{{- $_ := set $config "kubernetes" (dict "pod_resources_socket" "/var/lib/kubelet/pod-resources/kubelet.sock") }}
{{- $_ := set $config "discovery" (dict "enabled" $agent.seeProcesses) }}
{{- $config = mergeOverwrite $config $agent.config }}
{{- if not (dig "mqtt" "url" "" $config) }}
{{- fail "the agent has no broker; set agent.config.mqtt.url, or broker.enabled=true, or agent.enabled=false" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
data:
  agent.toml: {{ include "fleetctl.toml" $config | toJson }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
rules:
  # Each agent asks only about its own node, but a role cannot say so.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ .Release.Namespace }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "fleetctl.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "fleetctl.selector" $it | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "fleetctl.selector" $it | nindent 8 }}
      annotations:
        checksum/config: {{ toJson $config | sha256sum }}
    spec:
      {{- include "fleetctl.pod" $it | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: 45
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if $agent.seeProcesses }}
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      containers:
        - name: agent
          image: {{ $agent.image | default (include "fleetctl.image" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [agent, run, --config, /etc/fleetctl/agent.toml]
          env:
            - {name: FLEET_HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: CREDENTIALS_DIRECTORY, value: /run/credentials}
            - {name: FLEETCTL_WATCHDOG_FILE, value: /tmp/alive}
            # NVIDIA's runtime then mounts NVML and every device, and allocates none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $agent.privileged }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- with $agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          securityContext:
            runAsUser: 0  # only root can open the kubelet's socket
            runAsGroup: 0
            {{- $context := include "fleetctl.unprivileged" . | fromYaml }}
            {{- if $agent.privileged }}
            {{- $context = dict "privileged" true "readOnlyRootFilesystem" true }}
            {{- else if $agent.seeProcesses }}
            {{- $_ := set $context.capabilities "add" (list "DAC_READ_SEARCH" "SYS_PTRACE") }}
            {{- end }}
            {{- toYaml $context | nindent 12 }}
          # The agent touches this file while its loop turns, whether or not the broker is there.
          startupProbe:
            exec: &alive
              command: [sh, -c, 'find "$FLEETCTL_WATCHDOG_FILE" -mmin -1 | grep -q .']
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 36
          livenessProbe:
            exec: *alive
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            {{- include "fleetctl.volumeMounts" $it | nindent 12 }}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $agent.seeProcesses }}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            {{- end }}
      volumes:
        {{- include "fleetctl.volumes" $it | nindent 8 }}
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        # The folder, since a kubelet that restarts makes its socket anew.
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletDir | quote }}, type: Directory}
        {{- if $agent.seeProcesses }}
        - name: pod-logs
          hostPath: {path: /var/log/pods}
        {{- end }}
{{- end }}
