"""Kills `bookopt train` at random moments and compares the end with an unbroken run.

`python tests/killing.py 50` is the long version of what `test_resume.py` runs.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPES = {
    "dropout, batch norm, early stopping, restart": """
task: classification
data: {dataset: digits}
model: [dropout: {keep_prob: 0.9}, dense: 32, batch_norm, relu]
train:
  optimizer: {nadam: {learning_rate: 0.01, use_ema: true}}
  batch_size: 4
  epochs: 25
  reduce_lr_on_plateau: {patience: 2}
  early_stopping: {patience: 8, then: restart}
""",
    "convolution": """
task: classification
data: {dataset: digits}
model:
  - reshape: [8, 8, 1]
  - conv2d: {filters: 4, kernel_size: 3}
  - batch_norm
  - relu
  - dropout: {keep_prob: 0.8}
train:
  optimizer:
    nesterov: {learning_rate: {linear_decay: {initial_learning_rate: 0.01, decay_steps: 999}}}
  batch_size: 16
  epochs: 16
""",
    "Adam, then SSBroyden": """
task: classification
data: {dataset: digits}
model: [dense: {units: 8, kernel_regularizer: {l2: 1e-4}}, batch_norm, tanh]
train:
  - {optimizer: adam, batch_size: 16, epochs: 30}
  - {optimizer: ssbroyden, epochs: 300}
""",
}


def start(recipe, out, *overrides):
    command = [sys.executable, "-m", "bookopt_cli", "train", recipe, *overrides, "--out", out]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, out):
    """What must be the same however often the run was killed."""
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    result = json.loads((out / "result.json").read_text())
    kept = {
        key: result[key] for key in ("weights_sha256", "metrics", "status", "message", "phases")
    }
    return kept, (out / "history.csv").read_text()


def wait_for(process, condition):
    deadline = time.monotonic() + 120
    while process.poll() is None and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def kill_somewhere(process, out, rng):
    """Waits for new progress, and then kills at a moment of one of three kinds."""
    folder = out / "checkpoints"

    def names(pattern):
        return {
            os.path.join(top, name)
            for top, dirs, files in os.walk(folder)
            for name in dirs + files
            if name.startswith(pattern)
        }

    saved, stages = names("state-0"), names(("phase-", "state-all-data"))
    moment = rng.choices(["at random", "in a write", "between stages"], [3, 2, 1])[0]
    wait_for(process, lambda: names("state-0") - saved)
    if moment == "between stages" and len(stages) < 2:
        wait_for(
            process,
            lambda: len(names(("phase-", "state-all-data"))) > 1 or (out / "model.keras").exists(),
        )
    else:
        time.sleep(rng.uniform(0, 0.5))
        moment = moment.replace("between stages", "at random")
    if moment == "in a write":
        wait_for(process, lambda: names(".draft"))
    process.kill()
    process.communicate()
    if moment == "in a write" and not names(".draft"):
        moment = "at random"
    return moment if process.returncode == -signal.SIGKILL else None


def survive(text, kills, folder, rng):
    """Yields each run's moments of death, once it has ended as the unbroken run does."""
    recipe = folder / "recipe.yaml"
    recipe.write_text(text)
    unbroken = finish(start(recipe, folder / "unbroken"), folder / "unbroken")
    while kills:
        out, moments = folder / f"killed-{kills}", []
        while kills and (
            moment := kill_somewhere(start(recipe, out, "checkpoint_every=0"), out, rng)
        ):
            moments.append(moment)
            kills -= 1
            if (out / "model.keras").exists():
                break
        assert finish(start(recipe, out), out) == unbroken, moments
        assert moments, "The run ended before it could be killed."
        yield moments


if __name__ == "__main__":
    each = -(-int(sys.argv[1]) // len(RECIPES))
    for number, (name, text) in enumerate(RECIPES.items()):
        if str(number) in (sys.argv[2:] or str(number)):
            with tempfile.TemporaryDirectory() as scratch:
                for moments in survive(text, each, Path(scratch), random.Random(number)):
                    print(
                        f"{name}: identical after {len(moments)} kills: {', '.join(moments)}",
                        flush=True,
                    )
