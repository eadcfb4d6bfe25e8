"""The faults of `chaos.py`, and the runs that they strike."""

from __future__ import annotations

import json
import random
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from pipeline.storage import Storage
from tests.support.commands import COMMAND
from tests.support.corpus import read_samples, sample_members, tar_bytes

SAMPLES = 12
BACKLOG = 40
"""Shards that wait when a run starts, so that each fault meets work in flight."""
PATIENCE_SECONDS = 300


class FaultInjector:
    def __init__(
        self,
        chance: random.Random,
        folder: Path,
        bucket: str,
        model: Path,
        cluster: Any,
        proxy: Any,
    ) -> None:
        self.chance, self.cluster, self.proxy = chance, cluster, proxy
        self.input, self.output = f"{bucket}/in", f"{bucket}/out"
        self.shards = self.runs = 0
        self._model, self._job, self._log = model, folder / "job.yaml", folder / "log"
        self._started: list[subprocess.Popen[bytes]] = []
        self._expected = {0}
        self.driver: subprocess.Popen[bytes]
        folder.mkdir()
        self._job.write_text(json.dumps({"storage_options": proxy.options}))
        proxy.latency = 0.05
        for _ in range(2):
            cluster.add_node(num_cpus=1, num_gpus=1)

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for process in self._started:
            process.kill()
            process.wait()
        if error:
            print(self._log.read_text()[-6000:])

    @property
    def samples(self) -> int:
        return self.shards * SAMPLES

    def arguments(self, output: Path | str) -> list[str]:
        return [
            *("run", "--input", self.input, "--output", str(output), "--model", str(self._model)),
            *("--cpus-per-worker", "1", "--stall-timeout", "10"),
        ]

    def put_input(self, number: int) -> None:
        members = sample_members(self.chance.randrange(1000), SAMPLES)
        if self.chance.random() < 0.3:
            members[next(iter(members))] = b"no image"
        Storage().put(f"{self.input}/{number:05d}.tar", tar_bytes(members))

    def tars(self) -> list[str]:
        return [
            file.url for path, file in Storage().list(self.output).items() if path[-4:] == ".tar"
        ]

    def wait_for_work(self) -> None:
        """Until a run has just finished a shard and has more to do, and a moment longer."""
        seen, deadline = len(self.proxy.requests), time.monotonic() + PATIENCE_SECONDS
        while True:
            if self.driver.poll() is not None:
                self._judge_end()
                self._start()
                seen = len(self.proxy.requests)
            busy = any(request.writes(".tar") for request in self.proxy.requests[seen:])
            if busy and self.shards - len(self.tars()) > 6:
                time.sleep(self.chance.random() / 3)
                return
            if time.monotonic() > deadline:
                raise SystemExit("the run makes no progress")
            time.sleep(0.1)

    def finish(self) -> None:
        self.proxy.rule = lambda request: None
        for _ in range(2):
            self.driver.wait(PATIENCE_SECONDS)
            self._judge_end()
            self.driver = self._launch()
        self.driver.wait(PATIENCE_SECONDS)
        self._judge_end()

    def signal_driver(self, number: int) -> None:
        self._expected.add(-number if number == signal.SIGKILL else 128 + number)
        self.driver.send_signal(number)
        self.driver.wait(15)

    def start_second_run(self) -> None:
        second = self._launch()
        if (status := second.wait(PATIENCE_SECONDS)) != 3 and self.driver.poll() is None:
            raise SystemExit(f"a second run exited {status} beside the first")

    def kill_worker(self) -> None:
        workers = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                workers += [process] if "WorkerActor" in " ".join(process.cmdline()) else []
        self.chance.choice(workers).kill()

    def lose_node(self) -> None:
        nodes = sorted(self.cluster.cluster.worker_nodes, key=lambda node: node.node_id)
        self.cluster.remove_node(self.chance.choice(nodes))
        self.cluster.add_node(num_cpus=1, num_gpus=1)

    def misbehave(self, faults: list[Any], seconds: float, share: float) -> None:
        end, chance = time.monotonic() + seconds, random.Random(self.chance.random())
        self.proxy.rule = lambda request: (
            chance.choice(faults) if time.monotonic() < end and chance.random() < share else None
        )
        time.sleep(seconds)

    def hang_a_read(self) -> None:
        hangs = iter(["hang"])
        self.proxy.rule = lambda request: next(hangs, None) if request.reads(".tar") else None
        time.sleep(1)

    def spoil_output(self, spoil: Callable[[str], object]) -> None:
        # A run that finds one of its own shards gone says so with status 1.
        self._expected.add(1)
        spoil(self.chance.choice(self.tars()))

    def _start(self) -> None:
        done = len(self.tars())
        while self.shards - done < BACKLOG:
            self.put_input(self.shards)
            self.shards += 1
        self.driver = self._launch()

    def _launch(self) -> subprocess.Popen[bytes]:
        self.runs += 1
        command = [*COMMAND, *self.arguments(self.output), str(self._job)]
        with open(self._log, "ab") as log:
            options = ["--address", self.cluster.address, "--workers", "2"]
            self._started.append(subprocess.Popen(command + options, stdout=log, stderr=log))
        return self._started[-1]

    def _judge_end(self) -> None:
        if self.driver.returncode not in self._expected:
            raise SystemExit(f"a run ended with status {self.driver.returncode}")
        self._expected = {0}
        for url in self.tars():  # A partial shard would raise.
            with Storage().open(url) as stream:
                sum(1 for _ in read_samples(stream))


def _flip_a_byte(url: str) -> None:
    Storage().put(url, Storage().read(url).replace(b"caption", b"Caption", 1))


FAULTS: dict[str, Callable[[FaultInjector], None]] = {
    "worker killed": FaultInjector.kill_worker,
    "node lost": FaultInjector.lose_node,
    "driver killed": lambda injector: injector.signal_driver(signal.SIGKILL),
    "SIGTERM": lambda injector: injector.signal_driver(signal.SIGTERM),
    "SIGINT": lambda injector: injector.signal_driver(signal.SIGINT),
    "second run": FaultInjector.start_second_run,
    "5xx and throttling": lambda injector: injector.misbehave([500, 503], 2, 0.5),
    "resets and lost replies": lambda injector: injector.misbehave(["cut", "lose-reply"], 2, 0.5),
    "storage away": lambda injector: injector.misbehave(["reset"], 5, 1),
    "read hangs": FaultInjector.hang_a_read,
    "input replaced": lambda injector: injector.put_input(
        injector.chance.randrange(injector.shards)
    ),
    "output deleted": lambda injector: injector.spoil_output(Storage().remove),
    "output changed": lambda injector: injector.spoil_output(_flip_a_byte),
}
