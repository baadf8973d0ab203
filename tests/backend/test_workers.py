"""Several worker processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net"]


def test_a_job_resumes_exactly_after_a_worker_is_killed(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Without a network namespace, the workers would listen on every interface.")
    script = Path(__file__).parents[1] / "workers.py"
    done = subprocess.run([*ISOLATED, sys.executable, script, tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    assert [worker["status"] for worker in report["whole"] + report["resumed"]] == [0] * 4, report
    assert report["survivor"]["status"] == 1, report["survivor"]
    assert "Another worker has stopped" in report["survivor"]["output"]
    assert "Resuming" in report["resumed"][0]["output"]
    assert report["alone"]["status"] == 2
    assert "127.0.0.1:2007 did not answer" in report["alone"]["output"]

    whole, broken = (tmp_path / "worker-0" / name for name in ("whole", "broken"))
    results = [json.loads((run / "result.json").read_text()) for run in (whole, broken)]
    assert results[0]["weights_sha256"] == results[1]["weights_sha256"]
    assert results[0]["replicas"] == 2
    assert results[0]["metrics"]["val_accuracy"] > 0.85
    assert (whole / "history.csv").read_text() == (broken / "history.csv").read_text()
    assert not list((tmp_path / "worker-1").iterdir())
