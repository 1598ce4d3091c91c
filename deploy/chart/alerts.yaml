# Prometheus alert rules for pilot-provisioner. docs/runbook.md has the remedy for each.
# Scrape the replicas of one service under one `job`, and different services under different ones.
groups:
  - name: pilot-provisioner
    rules:
      - alert: ProvisionerDown
        expr: |
          (max by (job) (max_over_time(provisioner_info[1d])) unless max by (job) (provisioner_info))
          or absent_over_time(provisioner_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the provisioner answers, so no pilots are started.

      - alert: ProvisionerStalled
        expr: provisioner_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The provisioner at {{ $labels.instance }} answers, but completes no cycle.

      - alert: ProvisionerNoLeader
        expr: max by (job) (provisioner_acting) == 0 unless min by (job) (provisioner_dry_run) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is the leader, so no pilots are started.

      - alert: ProvisionerSeveralLeaders
        expr: sum by (job) (provisioner_acting * provisioner_healthy) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Several replicas launch at once, so quotas may be exceeded.

      - alert: ProvisionerCollectorUnread
        expr: |
          max by (job, name) (provisioner_source_age_seconds{kind="collector"}) > 600
          and min by (job, name) (provisioner_source_up{kind="collector"}) == 0
        labels: {severity: critical}
        annotations:
          summary: Collector {{ $labels.name }} has not been read for 10 minutes.

      - alert: ProvisionerScheddUnread
        # A schedd that has left the collector is watched for ten minutes more. That is not a fault.
        expr: |
          max by (job, name) (provisioner_source_age_seconds{kind="schedd"}) > 900
          and min by (job, name) (provisioner_source_up{kind="schedd"}) == 0
        labels: {severity: warning}
        annotations:
          summary: Schedd {{ $labels.name }} has not been read for 15 minutes, so its jobs get no pilots.

      - alert: ProvisionerBackendUnread
        expr: |
          max by (job, name) (provisioner_source_age_seconds{kind="backend"}) > 600
          and min by (job, name) (provisioner_source_up{kind="backend"}) == 0
        labels: {severity: critical}
        annotations:
          summary: Backend {{ $labels.name }} has not been read for 10 minutes, so it gets no launches.

      - alert: ProvisionerLaunchesRefused
        # At each retry the jobs have another reason for a moment, which must not reset the alert.
        expr: |
          max by (job, backend) (max_over_time(provisioner_idle_jobs{reason=~"rejected|refused|launch_failed|billing"}[5m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait because backend {{ $labels.backend }} refuses or fails launches.

      - alert: ProvisionerBackendErrors
        expr: |
          max by (job, backend) (provisioner_backend_failing) == 1
          unless max by (job, backend) (max_over_time(provisioner_idle_jobs{reason=~"rejected|refused|launch_failed|billing"}[5m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The latest launch, removal or request to drain on backend {{ $labels.backend }} failed.

      - alert: ProvisionerPilotsFailing
        expr: |
          sum by (job, backend) (increase(provisioner_pilots_ended_total{cause=~"failed|stuck|no_collector"}[1h]))
            > clamp_min(sum by (job, backend) (increase(provisioner_pilots_ended_total[1h])) / 4, 3)
          or sum by (job, backend) (provisioner_idle_jobs{reason="pilots_failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pilots on backend {{ $labels.backend }} keep failing.

      - alert: ProvisionerPilotsOverrun
        # A job that crashes its pilot is idle again only when its lease is over, by default after 40 minutes.
        expr: round(sum by (job, backend, resource) (increase(provisioner_pilot_overruns_total[3h]))) >= 2
        labels: {severity: warning}
        annotations:
          summary: Pilots on backend {{ $labels.backend }} keep running out of {{ $labels.resource }}.

      - alert: ProvisionerPilotsUnclaimed
        # While a probe pilot runs, the jobs have another reason, which must not reset the alert.
        expr: sum by (job, backend) (max_over_time(provisioner_idle_jobs{reason="pilots_unclaimed"}[15m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Pilots on backend {{ $labels.backend }} leave without the jobs that they were started for.

      - alert: ProvisionerPilotsQueued
        expr: sum by (job, backend) (provisioner_idle_jobs{reason="pilot_queued"}) > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: Pilots on backend {{ $labels.backend }} have been waiting for capacity for 6 hours.

      - alert: ProvisionerJobsUnserved
        expr: |
          max by (job, reason) (provisioner_idle_jobs{backend="", reason!~"filtered|not_flocking|schedd_unread|deferred|cool_down"}) > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: For 6 hours there have been jobs that no pilot can help ({{ $labels.reason }}).

      - alert: ProvisionerBudgetSpent
        # The service stops starting pilots a little before the limit, and not only at it.
        expr: |
          max by (job, backend, kind) (provisioner_budget_spent / (provisioner_budget_limit > 0)) >= 1
          or (
            max by (job, backend, kind) (provisioner_budget_spent / (provisioner_budget_limit > 0)) >= 0.8
            and on (job, backend) max by (job, backend) (provisioner_budget_per_hour) == 0
            and on (job, backend) max by (job, backend) (provisioner_idle_jobs{reason="budget"}) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} has spent its budget of {{ $labels.kind }}.

      - alert: ProvisionerBudgetLow
        expr: max by (job, backend, kind) (provisioner_budget_spent / provisioner_budget_limit) >= 0.8 < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} has spent {{ $value | humanizePercentage }} of its budget of {{ $labels.kind }}.

      - alert: ProvisionerBudgetRunningOut
        expr: |
          max by (job, backend, kind) (
            (provisioner_budget_spent + provisioner_budget_per_hour * (provisioner_budget_end_timestamp_seconds - time()) / 3600)
            / provisioner_budget_limit > 1
            and provisioner_budget_spent < provisioner_budget_limit
          )
        for: 1h
        labels: {severity: info}
        annotations:
          summary: At the present rate, backend {{ $labels.backend }} will spend its budget of {{ $labels.kind }} early.

      - alert: ProvisionerLedgerFailing
        expr: min by (job) (provisioner_source_up{kind="ledger"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The ledger cannot be used, so usage is not recorded, and backends that have a budget start nothing.

      - alert: ProvisionerTokenExpiring
        expr: |
          min by (job, token, backend) (provisioner_token_expiry_timestamp_seconds - provisioner_token_needed_seconds)
          - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.token }} token must be replaced within 7 days.

      - alert: ProvisionerSettingsRefused
        expr: provisioner_settings_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The provisioner at {{ $labels.instance }} refused its new settings, and runs on the old ones.

      - alert: ProvisionerWarnings
        expr: max by (job) (provisioner_warnings) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The provisioner has warnings; `provisioner status` shows them.
