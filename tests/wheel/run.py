"""Uses an installed zerod as a new user would: the programs on the PATH, and torchrun.

The working directory has tls.crt, tls.key and token. scripts/check-wheel makes them.
"""

import json
import subprocess
import sys
from pathlib import Path

TIMEOUT_S = 240
TRAINER = Path(__file__).with_name("trainer.py")


def main():
    shared = ["--token-file=token", "--tls-name=zerod"]
    command = ["zerod", "--listen=127.0.0.1:0", "--tls-cert=tls.crt", "--tls-key=tls.key"]
    command += [*shared, "--log-level=warn"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            ready, _, address = daemon.stdout.readline().strip().rpartition(" ")
            assert ready == "zerod ready at", "the daemon did not start"

            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
            subprocess.run([*torchrun, TRAINER, address], check=True, timeout=TIMEOUT_S)

            zeroctl = ["zeroctl", f"--address={address}", "--tls-ca=tls.crt", *shared]
            status = subprocess.check_output([*zeroctl, "status", "--json"], timeout=TIMEOUT_S)
            (job,) = json.loads(status)["jobs"]
            assert job["name"] == "wheel" and int(job["step"]) > 0, job
        finally:
            daemon.terminate()
    assert daemon.returncode == 0, f"the daemon ended with {daemon.returncode}"


if __name__ == "__main__":
    main()
