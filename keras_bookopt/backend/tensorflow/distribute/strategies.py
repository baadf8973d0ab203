"""Sets up the strategies that a recipe can name. Each raises ValueError with the way out."""

import contextlib
import functools
import json
import os
import socket
import time
from importlib import metadata
from typing import Any

import tensorflow as tf

from .workers import SHORTEST_TIMEOUT


def mirrored(devices: int | list[str] | None = None) -> Any:
    """On every GPU, on so many, or on those named. Without a GPU, a number splits the CPU."""
    gpus = len(tf.config.list_physical_devices("GPU"))
    if isinstance(devices, int) and devices > 1 and not gpus:
        cpu = tf.config.list_physical_devices("CPU")[0]
        # Once TensorFlow has started, the devices that it has must do.
        with contextlib.suppress(RuntimeError):
            parts = [tf.config.LogicalDeviceConfiguration()] * devices
            tf.config.set_logical_device_configuration(cpu, parts)
    if not isinstance(devices, list):
        devices = [f"{'GPU' if gpus else 'CPU'}:{i}" for i in range(devices or gpus or 1)]
    present = [d.name.rpartition("device:")[2] for d in tf.config.list_logical_devices()]
    names = tuple(name.upper().lstrip("/").removeprefix("DEVICE:") for name in devices)
    for name in names:
        if name not in present or names.count(name) > 1:
            raise ValueError(
                f"{name} is {'named twice' if name in present else 'missing'}: there are "
                f"{', '.join(present)}. The CPU can be split only by a number, in a new process."
            )
    return _mirrored(names)


@functools.cache
def _mirrored(names: tuple[str, ...]) -> Any:
    """One for each set of devices, because two would reuse each other's collectives."""
    return tf.distribute.MirroredStrategy(list(names))


def _cluster() -> tuple[str, list[str]]:
    """This worker's address, and the others'."""
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        cluster, task = config["cluster"], config["task"]
        own = cluster[task["type"]][task["index"]]
        everyone = [*cluster.get("chief", ()), *cluster.get("worker", ())]
        everyone.remove(own)
        for address in (own, *everyone):
            _split(address)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError):
        raise ValueError(
            'set TF_CONFIG on each worker, as in {"cluster": {"worker": ["host1:2222", '
            '"host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None
    return own, everyone


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _wait_for(own: str, others: list[str], seconds: float) -> None:
    """TensorFlow would wait for an hour. Its own server takes over the port after this."""
    deadline, waiting = time.monotonic() + seconds, list(others)
    try:
        family = socket.getaddrinfo(*_split(own), type=socket.SOCK_STREAM)[0][0]
        server = socket.create_server(_split(own), family=family, backlog=4096)
    except OSError as error:
        raise ValueError(f"this worker can't listen on {own}: {error.strerror}.") from None
    with server:
        while waiting:
            try:
                socket.create_connection(_split(waiting[0]), timeout=2).close()
                waiting.pop(0)
            except OSError:
                if time.monotonic() > deadline:
                    raise ValueError(
                        f"the worker at {waiting[0]} did not answer in {seconds:g} s. Start it, "
                        "check TF_CONFIG, or raise `timeout`."
                    ) from None
                time.sleep(0.2)


@functools.cache
def multi_worker(timeout: float) -> Any:
    _wait_for(*_cluster(), timeout)
    options = tf.distribute.experimental.CommunicationOptions(
        timeout_seconds=max(timeout, SHORTEST_TIMEOUT)
    )
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except RuntimeError:
        raise ValueError("TensorFlow has already started. Run it in a new process.") from None


def has_tpu_runtime() -> bool:
    return any(metadata.distributions(name="tensorflow-tpu"))


@functools.cache
def tpu(name: str) -> Any:
    if not has_tpu_runtime():
        raise ValueError(
            'this TensorFlow can\'t use a TPU. Install the extra: pip install ".[tpu]".'
        )
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise ValueError(f"no TPU '{name}' was found: {str(error).strip():.200}") from error
