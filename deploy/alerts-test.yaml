# For `promtool test rules`. Each alert is shown firing, and silent in the nearest healthy case.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one replica may go, but not all
    interval: 1m
    input_series:
      - {series: 'provisioner_info{job="a", instance="1"}', values: 1x5 stale}
      - {series: 'provisioner_info{job="a", instance="2"}', values: 1x20 stale}
      - {series: 'provisioner_info{job="b"}', values: 1x40}
    promql_expr_test:
      - eval_time: 20m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 30m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerDown", alertstate="firing", severity="critical", job="a"}', value: 1}
  - name: a service that was never scraped
    interval: 1m
    input_series: []
    promql_expr_test:
      - eval_time: 10m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerDown", alertstate="firing", severity="critical"}', value: 1}
  - name: a stalled loop
    interval: 1m
    input_series:
      - {series: 'provisioner_healthy{job="a", instance="1"}', values: 1 0 0 1x5 0x10}
    promql_expr_test:
      - eval_time: 8m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 16m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerStalled", alertstate="firing", severity="critical", job="a", instance="1"}', value: 1}
  - name: leaders; a dry run needs none
    interval: 1m
    input_series:
      - {series: 'provisioner_acting{job="a", instance="1"}', values: 1x10 0x10 1x10}
      - {series: 'provisioner_acting{job="a", instance="2"}', values: 0x21 1x10}
      - {series: 'provisioner_healthy{job="a", instance="1"}', values: 1x32}
      - {series: 'provisioner_healthy{job="a", instance="2"}', values: 1x32}
      - {series: 'provisioner_dry_run{job="a", instance="1"}', values: 0x32}
      - {series: 'provisioner_acting{job="b"}', values: 0x32}
      - {series: 'provisioner_dry_run{job="b"}', values: 1x32}
    promql_expr_test:
      - eval_time: 10m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 20m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerNoLeader", alertstate="firing", severity="critical", job="a"}', value: 1}
      - eval_time: 30m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerSeveralLeaders", alertstate="firing", severity="critical", job="a"}', value: 1}
  - name: unread sources; one that is only read seldom is sound
    interval: 1m
    input_series:
      - {series: 'provisioner_source_age_seconds{job="a", kind="collector", name="x"}', values: 0+60x20}
      - {series: 'provisioner_source_up{job="a", kind="collector", name="x"}', values: 0x20}
      - {series: 'provisioner_source_age_seconds{job="a", kind="schedd", name="x"}', values: 0+60x20}
      - {series: 'provisioner_source_up{job="a", kind="schedd", name="x"}', values: 0x20}
      - {series: 'provisioner_source_age_seconds{job="a", kind="backend", name="x"}', values: 0+60x20}
      - {series: 'provisioner_source_up{job="a", kind="backend", name="x"}', values: 0x20}
      - {series: 'provisioner_source_age_seconds{job="a", kind="schedd", name="seldom"}', values: 0+60x20}
      - {series: 'provisioner_source_up{job="a", kind="schedd", name="seldom"}', values: 1x20}
    promql_expr_test:
      - eval_time: 9m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 16m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerCollectorUnread", alertstate="firing", severity="critical", job="a", name="x"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerScheddUnread", alertstate="firing", severity="warning", job="a", name="x"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerBackendUnread", alertstate="firing", severity="critical", job="a", name="x"}', value: 1}
  - name: refusals, in spite of retries, and errors; a full backend is neither
    interval: 1m
    input_series:
      - {series: 'provisioner_idle_jobs{job="a", backend="k", reason="rejected"}', values: 1x9 stale 1x9 stale 1x50}
      - {series: 'provisioner_backend_failing{job="a", backend="k"}', values: 1x70}
      - {series: 'provisioner_idle_jobs{job="a", backend="m", reason="no_capacity"}', values: 5x70}
      - {series: 'provisioner_backend_failing{job="a", backend="m"}', values: 1x70}
    promql_expr_test:
      - eval_time: 10m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 20m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerLaunchesRefused", alertstate="firing", severity="critical", job="a", backend="k"}', value: 1}
      - eval_time: 65m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerLaunchesRefused", alertstate="firing", severity="critical", job="a", backend="k"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerBackendErrors", alertstate="firing", severity="warning", job="a", backend="m"}', value: 1}
  - name: failures, by their share or by a pause; preemption is none
    interval: 1m
    input_series:
      - {series: 'provisioner_pilots_ended_total{job="a", backend="k", cause="failed"}', values: 0+1x40}
      - {series: 'provisioner_pilots_ended_total{job="a", backend="m", cause="failed"}', values: 0+1x40}
      - {series: 'provisioner_pilots_ended_total{job="a", backend="m", cause="preempted"}', values: 0+20x40}
      - {series: 'provisioner_idle_jobs{job="b", backend="k", reason="pilots_failing"}', values: 3x40}
    promql_expr_test:
      - eval_time: 10m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 30m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerPilotsFailing", alertstate="firing", severity="warning", job="a", backend="k"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerPilotsFailing", alertstate="firing", severity="warning", job="b", backend="k"}', value: 1}
  - name: a job that ends a pilot with each lease; one overrun is no pattern
    interval: 1m
    input_series:
      - {series: 'provisioner_pilot_overruns_total{job="a", backend="k", resource="memory"}', values: 0x10 1x45 2x10}
      - {series: 'provisioner_pilot_overruns_total{job="a", backend="k", resource="disk"}', values: 0x10 1x56}
    promql_expr_test:
      - eval_time: 50m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 60m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerPilotsOverrun", alertstate="firing", severity="warning", job="a", backend="k", resource="memory"}', value: 1}
  - name: unclaimed pilots, in spite of a probe in between
    interval: 1m
    input_series:
      - {series: 'provisioner_idle_jobs{job="a", backend="k", reason="pilots_unclaimed"}', values: 1x25 stale _x8 1x40}
    promql_expr_test:
      - eval_time: 50m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 65m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerPilotsUnclaimed", alertstate="firing", severity="warning", job="a", backend="k"}', value: 1}
  - name: long waits; quotas and filters are meant
    interval: 1m
    input_series:
      - {series: 'provisioner_idle_jobs{job="a", backend="k", reason="pilot_queued"}', values: 2x370}
      - {series: 'provisioner_idle_jobs{job="a", backend="k", reason="quota.pilots"}', values: 2x370}
      - {series: 'provisioner_idle_jobs{job="a", reason="no_match"}', values: 2x370}
      - {series: 'provisioner_idle_jobs{job="a", reason="filtered"}', values: 2x370}
      - {series: 'provisioner_idle_jobs{job="a", reason="deferred"}', values: 2x370}
    promql_expr_test:
      - eval_time: 5h
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 365m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerPilotsQueued", alertstate="firing", severity="info", job="a", backend="k"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerJobsUnserved", alertstate="firing", severity="info", job="a", reason="no_match"}', value: 1}
  - name: budgets that are spent, low or spent too fast; a limit of zero is meant
    interval: 1m
    input_series:
      - {series: 'provisioner_budget_limit{job="a", backend="sound", kind="cost"}', values: 100x70}
      - {series: 'provisioner_budget_spent{job="a", backend="sound", kind="cost"}', values: 79x70}
      - {series: 'provisioner_budget_per_hour{job="a", backend="sound", kind="cost"}', values: 2x70}
      - {series: 'provisioner_budget_end_timestamp_seconds{job="a", backend="sound", kind="cost"}', values: 36000x70}
      - {series: 'provisioner_budget_limit{job="a", backend="zero", kind="cost"}', values: 0x70}
      - {series: 'provisioner_budget_spent{job="a", backend="zero", kind="cost"}', values: 0x70}
      - {series: 'provisioner_budget_per_hour{job="a", backend="zero", kind="cost"}', values: 0x70}
      - {series: 'provisioner_budget_end_timestamp_seconds{job="a", backend="zero", kind="cost"}', values: 36000x70}
      - {series: 'provisioner_budget_limit{job="a", backend="fast", kind="cost"}', values: 100x70}
      - {series: 'provisioner_budget_spent{job="a", backend="fast", kind="cost"}', values: 10x70}
      - {series: 'provisioner_budget_per_hour{job="a", backend="fast", kind="cost"}', values: 20x70}
      - {series: 'provisioner_budget_end_timestamp_seconds{job="a", backend="fast", kind="cost"}', values: 36000x70}
      - {series: 'provisioner_budget_limit{job="a", backend="low", kind="cost"}', values: 100x70}
      - {series: 'provisioner_budget_spent{job="a", backend="low", kind="cost"}', values: 80x70}
      - {series: 'provisioner_budget_per_hour{job="a", backend="low", kind="cost"}', values: 0x70}
      - {series: 'provisioner_budget_end_timestamp_seconds{job="a", backend="low", kind="cost"}', values: 36000x70}
      - {series: 'provisioner_budget_limit{job="a", backend="stopped", kind="cost"}', values: 100x70}
      - {series: 'provisioner_budget_spent{job="a", backend="stopped", kind="cost"}', values: 95x70}
      - {series: 'provisioner_budget_per_hour{job="a", backend="stopped", kind="cost"}', values: 0x70}
      - {series: 'provisioner_budget_end_timestamp_seconds{job="a", backend="stopped", kind="cost"}', values: 36000x70}
      - {series: 'provisioner_budget_limit{job="a", backend="spent", kind="cost"}', values: 100x70}
      - {series: 'provisioner_budget_spent{job="a", backend="spent", kind="cost"}', values: 100x70}
      - {series: 'provisioner_budget_per_hour{job="a", backend="spent", kind="cost"}', values: 1x70}
      - {series: 'provisioner_budget_end_timestamp_seconds{job="a", backend="spent", kind="cost"}', values: 36000x70}
      - {series: 'provisioner_idle_jobs{job="a", backend="stopped", reason="budget"}', values: 3x70}
    promql_expr_test:
      - eval_time: 65m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerBudgetRunningOut", alertstate="firing", severity="info", job="a", backend="fast", kind="cost"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerBudgetLow", alertstate="firing", severity="warning", job="a", backend="low", kind="cost"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerBudgetLow", alertstate="firing", severity="warning", job="a", backend="stopped", kind="cost"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerBudgetSpent", alertstate="firing", severity="warning", job="a", backend="stopped", kind="cost"}', value: 1}
          - {labels: 'ALERTS{alertname="ProvisionerBudgetSpent", alertstate="firing", severity="warning", job="a", backend="spent", kind="cost"}', value: 1}
  - name: a ledger that fails for long
    interval: 1m
    input_series:
      - {series: 'provisioner_source_up{job="a", kind="ledger", name="x"}', values: 0x5 1x5 0x15}
    promql_expr_test:
      - eval_time: 15m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 25m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerLedgerFailing", alertstate="firing", severity="warning", job="a"}', value: 1}
  - name: a token of 8 days is too short only for pilots that live for 2
    interval: 1m
    input_series:
      - {series: 'provisioner_token_expiry_timestamp_seconds{job="a", backend="k", token="pilot"}', values: 691200x2}
      - {series: 'provisioner_token_needed_seconds{job="a", backend="k", token="pilot"}', values: 172800x2}
      - {series: 'provisioner_token_expiry_timestamp_seconds{job="a", token="pool"}', values: 691200x2}
      - {series: 'provisioner_token_needed_seconds{job="a", token="pool"}', values: 0x2}
    promql_expr_test:
      - eval_time: 1m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerTokenExpiring", alertstate="firing", severity="warning", job="a", backend="k", token="pilot"}', value: 1}
  - name: refused settings and warnings
    interval: 1m
    input_series:
      - {series: 'provisioner_settings_refused{job="a", instance="1"}', values: 0x10 1x10 0x50}
      - {series: 'provisioner_warnings{job="a", instance="1"}', values: 1x70}
    promql_expr_test:
      - eval_time: 10m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples: []
      - eval_time: 20m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerSettingsRefused", alertstate="firing", severity="warning", job="a", instance="1"}', value: 1}
      - eval_time: 65m
        expr: ALERTS{alertstate="firing", job!=""}
        exp_samples:
          - {labels: 'ALERTS{alertname="ProvisionerWarnings", alertstate="firing", severity="info", job="a"}', value: 1}
