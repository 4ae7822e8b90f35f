# Alerting rules for a Prometheus that scrapes the collector, in a job with "fleetctl" in its name.
# They cover what the collector cannot say through its own receivers. See docs/monitoring.md.
groups:
  - name: fleetctl
    rules:
      - alert: FleetctlCollectorDown
        expr: up{job=~".*fleetctl.*"} == 0 or absent(up{job=~".*fleetctl.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The collector does not answer, so no alert about the fleet is sent.
          description: Read its log. Agents keep three days of samples.

      - alert: FleetctlCollectorRestarting
        expr: changes(process_start_time_seconds{job=~".*fleetctl.*"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The collector has restarted {{ $value }} times in half an hour.
          description: Read its log, and compare process_resident_memory_bytes with its limit.

      - alert: FleetctlCollectorNotReady
        expr: fleetctl_ready == 0 or fleetctl_state_readable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The collector cannot reach its broker, or cannot use its ledger or its tables.
          description: Run `fleetctl status` and `fleetctl doctor`, and check the free disk space.

      - alert: FleetctlReceiverFailing
        expr: fleetctl_receiver_age_seconds > 600 and fleetctl_receiver_failing == 1
        labels: {severity: critical}
        annotations:
          summary: Alerts have waited over ten minutes for {{ $labels.receiver }}.
          description: Run `fleetctl alerts test --receiver {{ $labels.receiver }}`.

      - alert: FleetctlReloadFailed
        expr: fleetctl_last_reload_successful == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A table or the rules file was refused, and the collector's next start will fail.
          description: Run `fleetctl status`, which names the fault. Correct it and reload.

      - alert: FleetctlBackupOld
        expr: time() - fleetctl_last_backup_timestamp_seconds > 2 * 86400
        labels: {severity: warning}
        annotations:
          summary: The last backup is {{ $value | humanizeDuration }} old.
          description: Read `journalctl -u fleetctl-backup`, or the log of whatever runs `fleetctl backup`.

      - alert: FleetctlCertificateEnding
        expr: fleetctl_certificate_end_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: A certificate ({{ $labels.certificate }}) ends within two weeks, or has ended.
          description: Run `fleetctl status` and `fleetctl hosts` for the dates, and renew it.

      - alert: FleetctlDevicesUnreadable
        expr: fleetctl_hosts_unreadable{loses="devices"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Hosts that cannot read their devices: {{ $value }}."
          description: Run `fleetctl hosts`, which gives each source and its fix.
