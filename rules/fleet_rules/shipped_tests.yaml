# Tests of the shipped rules, for `fleetctl rules test`. docs/rule-tests.md explains the format.
tests:
  - name: An idle workload is found after an hour, with its money, and closes when work resumes
    interval: 5m
    prices: {H100-SXM: 4}
    hosts:
      - host: gpu-1
        team: search
        workload: ranker
        series: {utilization: 0x2h 80%, memory_fraction: 60%}
    expect:
      - {at: 55m, alerts: []}
      - at: 1h
        alerts:
          - rule: WorkloadIdle
            subject: ranker
            labels: {team: search}
            summary: >-
              60% of memory is held, but no work is done. At this rate it wastes $23,360 a month.
              Before giving any up
      - {at: 2h10m, alerts: []}

  - name: A job that holds devices and runs nothing is named, once, with the way to free them
    interval: 5m
    prices: {H100-SXM: 4}
    hosts:
      - host: gpu-1
        team: vision
        workload: debug
        holder: {scheduler: slurm, id: 4711, labels: {user: ann}}
        series: {utilization: 90%x20m 0x2h 80%}
      - host: gpu-2
        devices: 1
        workload: notebook
        holder: {scheduler: kubernetes, id: notebook-0, kind: StatefulSet, labels: {namespace: lab}}
        series: {utilization: 0}
    expect:
      - {at: 40m, alerts: []}
      - at: 1h20m
        alerts:
          - rule: HeldButIdle
            labels: {team: vision, user: ann}
            summary: >-
              Slurm job 4711 (debug) of ann has held 8 H100-SXM for 1h with no work: 8 device-hours,
              or $32.00, and $23,360 a month if it goes on. To free them: scancel 4711
          - rule: HeldButIdle
            summary: kubectl --namespace=lab scale statefulset/notebook --replicas=0
          - {rule: WorkloadIdle, subject: debug, muted: true}
          - {rule: WorkloadIdle, subject: notebook, muted: true}
      - {at: 2h30m, rule: HeldButIdle, alerts: [{rule: HeldButIdle, labels: {namespace: lab}}]}

  - name: Unknown utilization is not idle
    interval: 5m
    hosts:
      - {host: gpu-1, workload: mig, series: {utilization: _, memory_fraction: 60%}}
    expect:
      - {at: 2h, alerts: []}

  - name: A day of light traffic is underuse, with the day's money
    interval: 15m
    hosts:
      - host: gpu-1
        workload: chat
        series: {utilization: 10%x12h 35%x2h 10%, output_tokens_per_second: 100}
    expect:
      - {at: 23h, alerts: []}
      - at: 1d
        alerts: [{rule: WorkloadUnderused, summary: 12% busy over 1d}]

  - name: A commitment that nothing runs on is a finding, and one that is nearly full is not
    interval: 15m
    capacity: |
      accelerator,count,price,from,term,site
      H100-SXM,64,2.50,2026-01-01,1y,ams1
      H100-SXM,17,2.50,2026-01-01,1y,fra1
    hosts:
      - {host: gpu-1, site: fra1, devices: 16, series: {utilization: 90%}}
    expect:
      - at: 2h
        alerts:
          - {rule: CapacityUnused, subject: committed H100-SXM at ams1, summary: "$116,800 a month"}

  - name: Pinned at idle power with no tokens is a hang, and pinned at full power is not
    hosts:
      - host: gpu-1
        workload: stuck
        series:
          utilization: 100%
          power_watts: 600x10m 120
          power_limit_watts: 700
          output_tokens_per_second: 900x10m 0
      - host: gpu-2
        workload: training
        series: {utilization: 100%, power_watts: 650, power_limit_watts: 700}
    expect:
      - {at: 20m, alerts: []}
      - at: 27m
        alerts: [{rule: WorkloadHung, subject: stuck, severity: critical, summary: no tokens}]

  - name: A rack warns at 80%, goes critical at 89%, and holds through a dip
    racks: {r1: 10000}
    hosts:
      - host: gpu-1
        rack: r1
        series:
          utilization: 90%
          power_throttled: 0x10m 40%
          host_watts: 8200x10m 9000x10m 8600x10m 7000
    expect:
      - {at: 5m, alerts: []}
      - at: 6m
        alerts: [{rule: RackNearBudget, summary: "near budget, but not throttling"}]
      - at: 30m
        alerts:
          - {rule: RackAtBudget, subject: r1, summary: already throttling, muted: false}
          - {rule: RackNearBudget, muted: true}
      - {at: 36m, alerts: []}

  - name: A silent host does not make its rack look safe
    racks: {r1: 10000}
    hosts:
      - {host: gpu-1, rack: r1, series: {host_watts: 4700x10m 2000}}
      - {host: gpu-2, rack: r1, series: {host_watts: 4700, agent: upx5m down}}
    expect:
      - {at: 40m, rule: RackAtBudget, alerts: [{rule: RackAtBudget}]}

  - name: Lasting thermal throttling warns, and a moment of it does not
    hosts:
      - {host: gpu-1, series: {thermal_throttled: 50%x3m 0x10m 50%}}
    expect:
      - {at: 20m, alerts: []}
      - {at: 25m, alerts: [{rule: ThermalThrottling, subject: gpu-1}]}

  - name: Slow first tokens miss the target
    hosts:
      - {host: gpu-1, workload: chat, series: {utilization: 70%, ttft_seconds: 0.4x20m 9x10m 0.4}}
    expect:
      - {at: 20m, alerts: []}
      - {at: 25m, alerts: [{rule: SlowFirstToken, subject: chat}]}
      - {at: 1h, alerts: []}

  - name: A lost device pages until it is back
    interval: 10s
    hosts:
      - {host: gpu-1, series: {status: okx1m lostx5m ok}}
    expect:
      - {at: 80s, alerts: []}
      - {at: 2m, alerts: [{rule: DeviceLost, summary: device 0 (gpu-1-0) is lost}]}
      - {at: 9m, alerts: []}

  - name: A dead exporter pages with the devices that go unwatched, and a dead engine waits for the digest
    prices: {H100-SXM: 4}
    hosts:
      - {host: gpu-1, series: {unreadable: nonex2m exporterx20m none}}
      - {host: gpu-2, series: {unreadable: enginex22m none}}
    expect:
      - {at: 4m, alerts: []}
      - at: 5m
        alerts: [{rule: DevicesUnreadable, subject: gpu-1, summary: "8 devices, at $23,360 a month"}]
      - at: 11m
        alerts: [{rule: DevicesUnreadable, subject: gpu-1}, {rule: SourceUnreadable, subject: gpu-2}]
      - {at: 35m, alerts: []}

  - name: A certificate is raised a month before its end, and pages in its last week
    hosts:
      - {host: gpu-1, series: {certificate_days: 31x5 29x5 6x5 800}}
    expect:
      - {at: 5m, alerts: []}
      - {at: 10m, alerts: [{rule: CertificateEnding, subject: gpu-1, summary: ends on 2026-06-30}]}
      - at: 15m
        alerts: [{rule: CertificateEnding, muted: true}, {rule: CertificateEndsThisWeek, muted: false}]
      - {at: 25m, alerts: []}

  - name: A serious Xid or an uncorrectable error pages for an hour, and an application's Xid does not
    interval: 5m
    hosts:
      - {host: gpu-1, series: {xid: 0 79 0}}
      - {host: gpu-2, series: {ecc_uncorrected: 0 2 0}}
      - {host: gpu-3, series: {xid: 0 13 0, ecc_corrected: 5}}
    expect:
      - at: 1h
        alerts:
          - {rule: HardwareError, subject: gpu-1, summary: Xid 79}
          - {rule: HardwareError, subject: gpu-2, summary: 2 uncorrectable ECC errors}
      - {at: 1h15m, alerts: []}

  - name: A last will pages sooner than a timeout, and a clean stop pages nobody
    interval: 10s
    hosts:
      - {host: crashed, series: {agent: upx1m lostx10m up}}
      - {host: hung, series: {agent: upx1m downx10m up}}
      - {host: stopped, series: {agent: upx1m stopped}}
      - {host: fine}
    expect:
      - {at: 2m, alerts: [{rule: AgentSilent, subject: crashed}]}
      - at: 4m
        alerts: [{rule: AgentSilent, subject: crashed}, {rule: AgentSilent, subject: hung}]
      - {at: 17m, alerts: [{rule: AgentStopped, subject: stopped}]}

  - name: A listed host that has never reported is raised until it does
    interval: 5m
    listed: {gpu-1: search, gpu-2: ads}
    hosts: [{host: gpu-1}, {host: gpu-2, series: {agent: downx1h up}}]
    expect:
      - {at: 1h, alerts: [{rule: HostNeverReported, subject: gpu-2, labels: {team: ads}}]}
      - {at: 1h10m, alerts: []}

  - name: A dark rack is one page
    hosts:
      - {host: gpu-1, site: ams, rack: r1, series: {agent: upx5m down}}
      - {host: gpu-2, site: ams, rack: r1, series: {agent: upx6m down}}
      - {host: gpu-3, site: ams, rack: r2}
    expect:
      - at: 10m
        alerts:
          - {rule: RackDark, subject: r1, muted: false}
          - {rule: AgentSilent, muted: true}
          - {rule: AgentSilent, muted: true}

  - name: A dark site is one page, and so is a dark fleet
    hosts:
      - {host: gpu-1, site: ams, series: {agent: upx5m down}}
      - {host: gpu-2, site: ams, series: {agent: upx5m down}}
      - {host: gpu-3, site: sin, series: {agent: upx15m down}}
    expect:
      - {at: 10m, rule: SiteDark, alerts: [{rule: SiteDark, subject: ams, muted: false}]}
      - {at: 10m, rule: FleetDark, alerts: []}
      - at: 20m
        rule: SiteDark
        alerts: [{rule: FleetDark, muted: false}, {rule: SiteDark, muted: true}]

  - name: A broker outage is one alert, and no host is blamed for it
    hosts: [{host: gpu-1}, {host: gpu-2}]
    collector: {broker: upx5m downx20m up}
    expect:
      - {at: 25m, alerts: [{rule: CollectorBlind, subject: broker}]}
      - {at: 30m, alerts: []}

  - name: InfluxDB may be down for ten minutes before anyone hears of it
    collector: {influxdb: down}
    expect:
      - {at: 9m, alerts: []}
      - {at: 12m, alerts: [{rule: CollectorDegraded, subject: influxdb}]}

  - name: The heartbeat fires with no fleet at all
    expect:
      - {at: 1m, alerts: [{rule: Heartbeat}]}

  - name: An unknown accelerator is unpriced
    hosts:
      - {host: new-1, accelerator: Prototype X1, devices: 4}
      - {host: gpu-1}
    expect:
      - {at: 2m, alerts: [{rule: UnpricedDevices, subject: Prototype X1, summary: 4 devices}]}

  - name: Halved throughput is a cost regression, and halved traffic is not
    interval: 1h
    prices: {H100-SXM: 4.5}
    hosts:
      - host: gpu-1
        workload: slower
        series: {utilization: 80%, output_tokens_per_second: 10000x4d 5000}
      - host: gpu-2
        workload: quieter
        series: {utilization: 80%x4d 40%, output_tokens_per_second: 10000x4d 5000}
    expect:
      - {at: 4d, alerts: []}
      - at: 5d
        alerts: [{rule: CostPerTokenRose, subject: slower, summary: up 100% from $1.00}]

  - name: A day that doubles the spend is unusual, and says why
    interval: 1h
    prices: {H100-SXM: 4}
    hosts:
      - {host: gpu-1, workload: chat, series: {utilization: 70%}}
      - {host: gpu-2, workload: sweep, series: {utilization: 70%, agent: downx15d up}}
    expect:
      - {at: 15d, rule: UnusualSpend, alerts: []}
      - at: 16d
        alerts: [{rule: UnusualSpend, summary: New workloads added $768 (sweep)}]

  - name: A team on course to overrun its budget hears of it after a day
    interval: 1h
    prices: {H100-SXM: 5}
    budgets: {search: 20000, ads: 30000}
    hosts:
      - {host: gpu-1, team: search, series: {utilization: 70%}}
      - {host: gpu-2, team: ads, series: {utilization: 70%}}
    expect:
      - {at: 12h, alerts: []}
      - at: 2d
        alerts: [{rule: BudgetOverrun, subject: search, summary: "on course for $28,800"}]

  - name: The same model, measured much cheaper on another chip, is a finding
    interval: 15m
    prices: {H100-SXM: 8, MI300X: 3}
    hosts:
      - host: gpu-1
        devices: 32
        workload: chat
        model: meta-llama/Llama-3.1-8B-Instruct
        series: &load
          utilization: 80%
          input_tokens_per_second: 128000
          output_tokens_per_second: 64000
          requests_per_second: 128
      - host: amd-1
        devices: 32
        accelerator: MI300X
        workload: canary
        model: meta-llama/Llama-3.1-8B-Instruct
        series: *load
    expect:
      - {at: 2d, alerts: [{rule: CheaperAccelerator, subject: chat, summary: MI300X}]}
