"""Certificates that are replaced while a cluster trains."""

import json
import shutil
import signal
import ssl

from metrics import METRICS, Scrape
from oracle import run_steps
from pki import Authority, Tokens
from processes import eventually, run

from test_security import await_log, engine_on, zeroctl

EXPIRY = "zerod_certificate_expiry_timestamp_seconds"


def expiry_of(path):
    printed = run("openssl", "x509", "-noout", "-enddate", "-in", path).stdout
    return ssl.cert_time_to_seconds(printed.strip().removeprefix("notAfter="))


def await_expiry(metrics_address, file, path):
    eventually(lambda: Scrape(metrics_address).total(EXPIRY, file=file) == expiry_of(path))


def issue_all(directory, days):
    """Writes a new CA and its certificates over any old ones, and returns a client's files."""
    authority = Authority(directory)
    cert, key = authority.issue("both", days=days)
    return {"tls_ca": str(authority.cert), "tls_cert": str(cert), "tls_key": str(key)}


def as_flags(files):
    return [f"--{name.replace('_', '-')}={value}" for name, value in files.items()]


def test_a_running_job_outlasts_the_renewal_of_every_certificate_and_the_ca(
    attach, start_daemon, tmp_path
):
    files = issue_all(tmp_path, days=1) | {"token_file": str(Tokens(tmp_path).file)}
    old = {name: shutil.copy(path, f"{path}.old") for name, path in files.items()}
    first = start_daemon(*as_flags(files), *METRICS)
    second = start_daemon(*as_flags(files), *METRICS, "--join", first.address)
    described = json.loads(first.zeroctl(*as_flags(files), "status", "--json").stdout)["daemons"]
    engine = engine_on(attach, first.address, files, transport="grpc")
    run_steps(engine, [0])

    issue_all(tmp_path, days=90)
    for each in described:
        await_expiry(each["metrics_address"], "tls-cert", old["tls_cert"])
    assert zeroctl(first.address, old, "status").returncode == 0
    for daemon in (first, second):
        daemon.process.send_signal(signal.SIGHUP)
    for each in described:
        await_expiry(each["metrics_address"], "tls-cert", files["tls_cert"])
        await_expiry(each["metrics_address"], "tls-ca", files["tls_ca"])

    assert "certificate of another CA" in zeroctl(first.address, old, "status").stderr
    old_client = old | {"tls_ca": files["tls_ca"]}
    assert "client certificate" in zeroctl(first.address, old_client, "status").stderr
    # A save makes the trainer connect again, and a drain the daemons.
    engine.save_checkpoint(tmp_path / "saved")
    with first.start_zeroctl(*as_flags(files), "drain", second.address) as drain:
        eventually(lambda: run_steps(engine, [engine.global_steps]) and drain.poll() is not None)
    assert drain.returncode == 0
    assert run_steps(engine, [engine.global_steps])[0].outcome == "applied"


def test_half_replaced_files_change_nothing_for_a_daemon_or_a_trainer(
    attach, start_daemon, tmp_path, capfd
):
    files = issue_all(tmp_path, days=1)
    daemon = start_daemon(*as_flags(files))
    engine = engine_on(attach, daemon.address, files, transport="grpc")
    run_steps(engine, [0])
    shutil.copy(Authority(tmp_path, "other").issue("both")[0], files["tls_cert"])
    daemon.process.send_signal(signal.SIGHUP)
    await_log(capfd, "the certificates stay as they were: the TLS key is not that of the")
    engine.save_checkpoint(tmp_path / "saved")
    assert (tmp_path / "saved" / "latest").exists()


def test_a_chain_expires_with_its_first_certificate(start_daemon, tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("daemon", days=90)
    cert.write_text(cert.read_text() + authority.cert.read_text())
    daemon = start_daemon("--tls-cert", cert, "--tls-key", key, *METRICS)
    status = json.loads(daemon.zeroctl("--tls-ca", authority.cert, "status", "--json").stdout)
    scrape = Scrape(status["daemons"][0]["metrics_address"])
    assert scrape.total(EXPIRY) == expiry_of(authority.cert) < expiry_of(cert)


def test_a_daemon_reaches_a_restarted_etcd_with_renewed_certificates(
    attach, start_etcd, start_daemon, tmp_path
):
    ca, cert, key = issue_all(tmp_path, days=1).values()
    tls = f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={ca}"
    etcd = start_etcd(*tls, "--client-cert-auth", scheme="https").await_ready()
    flags = "--etcd", etcd.url, "--etcd-ca", ca, "--etcd-cert", cert, "--etcd-key", key
    daemon = start_daemon(*flags, *METRICS)
    metrics_address = daemon.status()["daemons"][0]["metrics_address"]
    etcd.kill()
    issue_all(tmp_path, days=90)
    daemon.process.send_signal(signal.SIGHUP)
    await_expiry(metrics_address, "etcd-cert", cert)
    await_expiry(metrics_address, "etcd-ca", ca)
    etcd.start()
    etcd.await_ready()
    # A new job needs a record in etcd.
    assert run_steps(engine_on(attach, daemon.address, {}, job="run"), [0])[0].outcome == "applied"
