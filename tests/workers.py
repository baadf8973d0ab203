"""Two real workers on 127.0.0.1, of which one is killed. `test_workers.py` runs this.

TensorFlow's server listens on every interface whatever TF_CONFIG says, so this runs only in a
network namespace of its own, which has nothing but the loopback.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

RECIPE = """\
task: classification
data: {dataset: iris}
distribute: {multi_worker: {timeout: 120}}
checkpoint_every: 0
model: [dense: 8, batch_norm, relu, dropout: {keep_prob: 0.8}]
train: {optimizer: nesterov, epochs: 60, batch_size: 15}
"""
started = []


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare -rn`"
    set_flags, up = 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def start(folder, index, port, *arguments):
    """Each worker has a folder of its own, as on another machine."""
    home = folder / f"worker-{index}"
    home.mkdir(exist_ok=True)
    cluster = {"worker": [f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    command = [sys.executable, "-m", "bookopt_cli", "train", folder / "recipe.yaml", *arguments]
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started.append(
        subprocess.Popen(command, cwd=home, env=environment | {"TF_CONFIG": config}, **pipes)
    )
    return started[-1]


def ended(worker):
    output = worker.communicate(timeout=240)[0]
    return {"status": worker.returncode, "output": output[-3000:]}


def scenario(folder):
    (folder / "recipe.yaml").write_text(RECIPE)

    def both(port, out):
        return [start(folder, index, port, "--out", out) for index in (0, 1)]

    report = {"whole": list(map(ended, both(2000, "whole")))}
    chief, other = both(2002, "broken")
    log = folder / "worker-0/broken/checkpoints/phase-1/state-epochs.jsonl"
    while chief.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
        time.sleep(0.005)
    other.kill()
    began = time.monotonic()
    report["survivor"] = ended(chief) | {"seconds": time.monotonic() - began}
    report["resumed"] = list(map(ended, both(2004, "broken")))
    report["alone"] = ended(start(folder, 0, 2006, "distribute.multi_worker.timeout=1"))
    return report


if __name__ == "__main__":
    raise_loopback()
    try:
        print(json.dumps(scenario(Path(sys.argv[1]))))
    finally:
        for process in started:
            process.kill()
