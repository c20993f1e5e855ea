"""The dashboard, the alerts and grpcurl, against a live daemon."""

import json
import re
import shlex

import pytest
import yaml

from deployed import CHECKOUT, DEPLOY, documented, output, tool
from metrics import Scrape
from oracle import Language, make_config, run_steps
from pki import Authority, Tokens, loopback_tls
from processes import run

MONITORING = DEPLOY / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
GROUPS = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
OF_PROMETHEUS = {"job": "zerod", "instance": "node1"}
METRIC = r"\b(?:zerod_\w+|up)\b"


@pytest.fixture
def scrapes(attach, start_daemon, tmp_path, monkeypatch):
    """From before and after a step."""
    tls, ca = loopback_tls(tmp_path)
    monkeypatch.setenv("ZEROD_TLS_CA", ca)
    daemon = start_daemon("--metrics-listen", "127.0.0.1:0", *tls)
    engine = attach(Language(), make_config(zerod={"address": daemon.address, "job": "run"}))
    address, taken = daemon.status()["daemons"][0]["metrics_address"], []
    for step in range(2):
        run_steps(engine, [step])
        taken.append(Scrape(address))
    return taken


def labels_in(text):
    lists = " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", text))
    matched = re.findall(r'(\w+)(?:=|!=|=~)"', text)
    shown = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", text) + re.findall(r", (\w+)\)$", text)
    return {*re.findall(r"\w+", lists), *matched, *shown}


def test_queries_name_only_metrics_labels_and_values_that_exist(scrapes):
    known = {"up": set(OF_PROMETHEUS)}
    for sample in scrapes[-1].samples:
        known[sample.name] = {*sample.labels, *OF_PROMETHEUS}
    panels = [each.get("legendFormat", "") + " " + each["expr"] for each in TARGETS]
    alerts = [rule["annotations"]["summary"] + " " + rule["expr"] for rule in RULES]
    variables = [each["query"] for each in DASHBOARD["templating"]["list"][1:]]
    for text in panels + alerts + variables:
        selectors = re.findall(rf"({METRIC})(\{{.*?\}})?", text)
        assert all(labels_in(matchers) <= known[name] for name, matchers in selectors), text
        assert labels_in(text) <= set.union(*(known[name] for name, _ in selectors)), text
    assert set(re.findall(METRIC, " ".join(panels))) == scrapes[-1].names()

    protocol = (CHECKOUT / "proto/zerod/v1/admin.proto").read_text()
    phases = re.findall(r"\w+", re.search(r"((?: *//.*\n)+) *string phase", protocol)[1])
    for name, label, values in re.findall(r'(zerod_\w+)\{(\w+)[!=~]+"(.*?)"', " ".join(alerts)):
        live = {s.labels[label] for s in scrapes[-1].samples if s.name == name}
        assert set(values.split("|")) <= (set(phases) if name == "zerod_job_info" else live)


def test_prometheus_finds_data_for_every_panel(scrapes, tmp_path):
    series = {}
    for scrape in scrapes:
        for name, labels, value, *_ in scrape.samples:
            if name != "zerod_job_info" or scrape is scrapes[0]:  # Its label "phase" may change.
                pairs = ",".join(f'{k}="{v}"' for k, v in (labels | OF_PROMETHEUS).items())
                series.setdefault(f"{name}{{{pairs}}}", []).append(f"{value:f}")
    variables = {"job": "zerod", "job_name": ".*", "__rate_interval": "5m"}
    queries = [re.sub(r"\$(\w+)", lambda found: variables[found[1]], t["expr"]) for t in TARGETS]
    test = {
        "interval": "1m",
        "input_series": [{"series": k, "values": " ".join(v)} for k, v in series.items()],
        "promql_expr_test": [
            {"expr": f"group(({query}) >= 0)", "eval_time": "1m", "exp_samples": [{"value": 1}]}
            for query in queries
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    output(tool("promtool"), "test", "rules", tmp_path / "test.yaml")
    output(tool("promtool"), "check", "metrics", input=scrapes[-1].text)


def test_each_alert_fires_when_it_should_and_is_in_the_manual(tmp_path):
    output(tool("promtool"), "test", "rules", MONITORING / "alerts_test.yaml")
    for path in (MONITORING / "alerts_test.yaml", CHECKOUT / "docs" / "monitoring.md"):
        assert set(re.findall(r"\bZerod\w+", path.read_text())) == {r["alert"] for r in RULES}
    (tmp_path / "alerts.yaml").symlink_to(MONITORING / "alerts.yaml")
    (tmp_path / "prometheus.yaml").write_text(documented("monitoring.md", "scrape_configs:"))
    output(tool("promtool"), "check", "config", tmp_path / "prometheus.yaml")


def test_grpcurl_gets_the_status_by_reflection(attach, start_daemon, tmp_path):
    authority, tokens = Authority(tmp_path), Tokens(tmp_path)
    cert, key = authority.issue("daemon", "DNS:zerod")
    cert.write_text(cert.read_text() + authority.cert.read_text())
    daemon = start_daemon("--token-file", tokens.file, "--tls-cert", cert, "--tls-key", key)
    keys = {"token_file": str(tokens.of["ann"]), "tls_ca": str(authority.cert), "tls_name": "zerod"}
    attach(Language(), make_config(zerod={"address": daemon.address, "job": "run", **keys}))
    command = documented("monitoring.md", "grpcurl ").replace("node1:7460", daemon.address)
    command = command.replace("tls.crt", str(authority.cert))
    command = command.replace("grpcurl ", shlex.quote(str(tool("grpcurl"))) + " ")

    status = json.loads(output("sh", "-c", command, cwd=tmp_path))
    assert [(job["name"], job["owner"]) for job in status["jobs"]] == [("run", "ann")]
    refused = run("sh", "-c", command.replace("ann.token", "eve.token"), cwd=tmp_path)
    assert refused.returncode != 0 and "Unauthenticated" in refused.stderr
