"""What the Helm chart gives the Prometheus Operator. It needs Helm, but no cluster."""

import yaml
from test_helm import SETTINGS, render

from lab.host import CHECKOUT


def test_the_chart_ships_the_alert_rules_and_gives_each_release_a_job_of_its_own(tmp_path):
    rule = {"enabled": True, "labels": {"release": "prometheus"}}
    made = render(tmp_path, SETTINGS, serviceMonitor={"enabled": True}, prometheusRule=rule)
    assert made["PrometheusRule"]["spec"] == yaml.safe_load((CHECKOUT / "deploy/alerts.yaml").read_text())
    assert made["PrometheusRule"]["metadata"]["labels"]["release"] == "prometheus"
    [endpoint] = made["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["relabelings"] == [{"targetLabel": "job", "replacement": "home/osg-provisioner"}]
    assert "PrometheusRule" not in render(tmp_path, SETTINGS)
