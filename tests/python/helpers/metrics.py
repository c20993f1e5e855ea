"""Reads a daemon's HTTP pages."""

import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

METRICS = "--metrics-listen", "127.0.0.1:0"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def metrics_address(daemon):
    (own,) = (each for each in daemon.status()["daemons"] if each["address"] == daemon.address)
    return own["metrics_address"]


def get(address, path):
    """Returns the status and the text."""
    try:
        with _DIRECT.open(f"http://{address}{path}", timeout=60) as page:
            return page.status, page.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Scrape:
    def __init__(self, address):
        status, self.text = get(address, "/metrics")
        assert status == 200
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def names(self):
        return {sample.name for sample in self.samples}

    def total(self, name, **labels):
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, (name, labels)
        return sum(sample.value for sample in found)
