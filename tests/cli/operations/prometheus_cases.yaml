# For `promtool test rules`. Each case lists the alerts that fire at 40 minutes.
rule_files: [../../../systemd/prometheus-rules.yaml]
tests:
  - name: A collector that is well
    interval: 1m
    input_series:
      - {series: 'up{job="fleetctl"}', values: 1x30 0x2 1x10}
      - {series: 'up{job="node"}', values: 0x40}
      - {series: 'process_start_time_seconds{job="fleetctl"}', values: 1x32 2x10}
      - {series: fleetctl_ready, values: 1x37 0x3}
      - {series: fleetctl_state_readable, values: 1x40}
      - {series: fleetctl_receiver_age_seconds, values: 0x37 60+60x3}
      - {series: fleetctl_receiver_failing, values: 1x40}
      - {series: fleetctl_last_reload_successful, values: 1x40}
      - {series: fleetctl_last_backup_timestamp_seconds, values: -86400x40}
      - {series: fleetctl_certificate_end_timestamp_seconds, values: 1300000x40}
      - {series: 'fleetctl_hosts_unreadable{loses="devices"}', values: 0x40}
      - {series: 'fleetctl_hosts_unreadable{loses="engines"}', values: 3x40}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 40m}

  - name: One that is not
    interval: 1m
    input_series:
      - {series: 'up{job="fleetctl"}', values: 0x40}
      - {series: 'process_start_time_seconds{job="fleetctl"}', values: 0+1x40}
      - {series: fleetctl_ready, values: 0x40}
      - {series: fleetctl_receiver_age_seconds, values: 0+60x40}
      - {series: fleetctl_receiver_failing, values: 1x40}
      - {series: fleetctl_last_reload_successful, values: 0x40}
      - {series: fleetctl_last_backup_timestamp_seconds, values: -172800x40}
      - {series: fleetctl_certificate_end_timestamp_seconds, values: 1200000x40}
      - {series: 'fleetctl_hosts_unreadable{loses="devices"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="FleetctlCollectorDown"}', value: 1}
          - {labels: '{alertname="FleetctlCollectorRestarting"}', value: 1}
          - {labels: '{alertname="FleetctlCollectorNotReady"}', value: 1}
          - {labels: '{alertname="FleetctlReceiverFailing"}', value: 1}
          - {labels: '{alertname="FleetctlReloadFailed"}', value: 1}
          - {labels: '{alertname="FleetctlBackupOld"}', value: 1}
          - {labels: '{alertname="FleetctlCertificateEnding"}', value: 1}
          - {labels: '{alertname="FleetctlDevicesUnreadable"}', value: 1}

  - name: One that is no longer a target
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="FleetctlCollectorDown"}', value: 1}]
