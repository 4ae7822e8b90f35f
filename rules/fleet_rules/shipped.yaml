# The shipped rules. docs/alerts.md lists every kind and key, and docs/runbook.md says what to do.
# To change a few, start your own file with `shipped: true` and repeat those by name.
rules:
  # Money. These wait for the digest.
  - name: WorkloadIdle
    kind: low_utilization
    below: 5%
    window: 1h
    causes: [nothing_running, memory_held, low_traffic, bursty, kv_cache_full]

  - name: WorkloadUnderused
    kind: low_utilization
    below: 30%
    window: 1d
    causes: [nothing_running, memory_held, low_traffic, bursty, kv_cache_full]
    severity: info

  # Its window is the shortest, so that it comes first and holds back the two above.
  - name: HeldButIdle
    kind: held_idle
    window: 45m

  - name: CapacityUnused
    kind: unused_capacity
    above: 10%

  - name: CheaperAccelerator
    kind: cheaper_accelerator

  - name: CostPerTokenRose
    kind: cost_regression
    above: 25%
    window: 1d

  - name: UnusualSpend
    kind: unusual_spend
    above: 25%

  - name: BudgetOverrun
    kind: budget_overrun

  - name: UnpricedDevices
    kind: unpriced_devices

  # Power. The thresholds and their hysteresis are those of Patel et al., POLCA, arXiv:2308.12908.
  - name: RackNearBudget
    kind: rack_power
    above: 80%
    for: 5m
    keep_firing_for: 5m

  - name: RackAtBudget
    kind: rack_power
    above: 89%
    for: 2m
    keep_firing_for: 5m
    severity: critical

  - name: ThermalThrottling
    kind: threshold
    metric: thermal_throttled
    above: 20%
    for: 10m
    keep_firing_for: 10m
    summary: Heat is slowing it down; check fans and inlet temperature.

  # Workloads.
  - name: WorkloadHung
    kind: low_utilization
    causes: [hang]
    window: 15m
    severity: critical

  - name: SlowFirstToken
    kind: latency_target
    metric: ttft
    quantile: 95%
    above: 5s
    window: 15m
    keep_firing_for: 10m

  # Hardware.
  - name: DeviceLost
    kind: device_lost
    for: 30s
    keep_firing_for: 2m

  - name: HardwareError
    kind: hardware_error
    keep_firing_for: 1h

  # Silence. An agent that was stopped on purpose pages nobody.
  - name: AgentSilent
    kind: agent_silent
    after: 2m
    when: [lost, timeout]
    severity: critical

  - name: AgentStopped
    kind: agent_silent
    after: 15m
    when: [stopped]
    severity: info
    delivery: digest

  - name: HostNeverReported
    kind: never_reported

  - {name: RackDark, kind: hosts_dark, per: rack, when: [lost, timeout]}
  - {name: SiteDark, kind: hosts_dark, per: site, when: [lost, timeout]}
  - {name: FleetDark, kind: hosts_dark, per: fleet, when: [lost, timeout]}

  # An agent that reports, but not everything. Only blindness to devices pages.
  - name: DevicesUnreadable
    kind: source_unreadable
    loses: [devices]
    for: 2m
    keep_firing_for: 2m

  - name: SourceUnreadable
    kind: source_unreadable
    loses: [readings, engines, power, owners, delivery]
    for: 10m
    keep_firing_for: 10m
    delivery: digest

  - {name: CertificateEnding, kind: certificate_ending, within: 30d, severity: info, delivery: digest}
  - {name: CertificateEndsThisWeek, kind: certificate_ending, within: 7d}

  # The collector itself.
  - name: CollectorBlind
    kind: collector_trouble
    components: [broker, prometheus, ledger]
    for: 2m
    keep_firing_for: 1m
    severity: critical

  - name: CollectorDegraded
    kind: collector_trouble
    components: [influxdb, outbox, refusals, receivers, rules, archive]
    for: 10m
    keep_firing_for: 5m

  - name: Heartbeat
    kind: heartbeat
