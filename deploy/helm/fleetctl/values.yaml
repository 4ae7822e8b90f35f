# docs/kubernetes.md has examples. Keep secrets out of `config`, which becomes a ConfigMap.

# Built from deploy/Dockerfile, and pushed to a registry of your own.
image:
  repository: fleetctl
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret to use in place of the one that the chart generates. It needs `api-token`, and with the
# chart's broker `agent-mqtt-password`, `collector-mqtt-password`, `ca.crt`, `broker.crt` and `broker.key`.
existingSecret: ""

agent:
  enabled: true
  image: ""  # a whole name, for the Dockerfile's smaller `agent` target; default: the image above
  config: {}  # agent.toml
  credentials: ""  # a Secret whose keys become files in $CREDENTIALS_DIRECTORY
  # The host's processes and network, with SYS_PTRACE and DAC_READ_SEARCH. They are how the agent
  # finds serving engines and their tokens. Without them, devices and their pods are still known.
  seeProcesses: true
  # For MIG, and where no NVIDIA runtime hands the driver to a pod that requests no GPU.
  privileged: false
  runtimeClassName: ""  # such as nvidia, where that is not the nodes' default
  kubeletDir: /var/lib/kubelet
  stateDir: /var/lib/fleetctl-agent  # on the node, so that the spool outlives the pod
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 256Mi}
  env: []
  volumes: []
  volumeMounts: []
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - operator: Exists  # accelerator nodes are usually tainted

collector:
  enabled: true
  config: {}  # collector.toml. Single sign-on is its `http.proxy`; see docs/access.md
  # Files beside collector.toml, by name. One named for a key, such as prices.csv or rules.yaml, sets it.
  files: {}
  credentials: ""  # a Secret whose keys become files in $CREDENTIALS_DIRECTORY
  storage:
    size: 20Gi
    className: ""  # default: the cluster's. SQLite needs a block device, not NFS
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 2Gi}
  env: []
  volumes: []
  volumeMounts: []
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

# Mosquitto, with TLS and passwords. To use your own, turn it off and set `mqtt` in each `config`.
broker:
  enabled: true
  image: eclipse-mosquitto:2.0
  resources:
    requests: {cpu: 20m, memory: 32Mi}
    limits: {memory: 512Mi}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

# A ServiceMonitor and a PrometheusRule, which need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 1m
  labels: {}  # by which your Prometheus selects them

# The same alerting rules as a ConfigMap, for a Prometheus without the operator.
prometheusRules:
  enabled: true
  labels: {}

# A ConfigMap for each Grafana dashboard. They read InfluxDB.
dashboards:
  enabled: true
  labels:
    grafana_dashboard: "1"
