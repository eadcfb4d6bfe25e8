"""The faults of `chaos.py` that strike a live run, and the runs that they strike."""

from __future__ import annotations

import json
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.chaos_device import CONDITION
from pipeline.storage import Entry, Storage
from tests.support.commands import wait_until
from tests.support.corpus import read_samples, sample_members, tar_bytes

COMMAND = [sys.executable, "-c", "from benchmarks.chaos_device import main; main()"]
SAMPLES = 4
FOLDER_SHARDS = 8
BACKLOG = 40
"""Shards that wait when a run starts, so that each fault meets work in flight."""
PATIENCE_SECONDS = 300


def tars_below(url: str) -> dict[str, Entry]:
    return {path: file for path, file in Storage().list(url).items() if path.endswith(".tar")}


class FaultInjector:
    def __init__(
        self,
        chance: random.Random,
        folder: Path,
        input: str,
        output: str,
        model: Path,
        cluster: Any,
        proxy: Any,
    ) -> None:
        self.chance, self.cluster, self.proxy = chance, cluster, proxy
        self.folder, self.input, self.output, self.model = folder, input, output, model
        self.root = input
        self.shards = self.runs = 0
        self.driver: subprocess.Popen[bytes] | None = None
        self._job, self._log = folder / "job.yaml", folder / "log"
        self._started: list[subprocess.Popen[bytes]] = []
        self._expected = {0}
        self._checked: set[Entry] = set()
        self._conditions: dict[Any, Path] = {}
        self._bad_node: Any = None
        self._job.write_text(json.dumps({"storage_options": proxy.options}))
        self._log.touch()
        proxy.latency = 0.02
        for _ in range(2):
            self._add_node()

    def __enter__(self) -> Self:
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

    @property
    def retirements(self) -> int:
        return self._log.read_text().count("is retired")

    def arguments(self, output: Path | str) -> list[str]:
        return [
            *("run", "--input", self.input, "--input-root", self.root, "--output", str(output)),
            *("--model", str(self.model), "--cpus-per-worker", "1", "--stall-timeout", "10"),
        ]

    def put_input(self, url: str) -> None:
        members = sample_members(self.chance.randrange(10**6), SAMPLES)
        if self.chance.random() < 0.3:
            members[next(iter(members))] = b"no image"
        Storage().put(url, tar_bytes(members))

    def add_inputs(self, count: int) -> None:
        for number in range(self.shards, self.shards + count):
            self.put_input(f"{self.input}/part-{number // FOLDER_SHARDS:03d}/{number:05d}.tar")
            self.shards += 1

    def pick(self, below: str) -> str:
        return self.chance.choice(sorted(file.url for file in tars_below(below).values()))

    def wait_for_work(self) -> None:
        """Until a run has just finished a shard and has more to do, and a moment longer."""
        seen, deadline = len(self.proxy.requests), time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if not self.driver or self.driver.poll() is not None:
                self.end_run()
                self.add_inputs(BACKLOG - (self.shards - len(tars_below(self.output))))
                self.driver, seen = self._launch(), len(self.proxy.requests)
            busy = any(request.writes(".tar") for request in self.proxy.requests[seen:])
            if busy and self.shards - len(tars_below(self.output)) > 6:
                time.sleep(self.chance.random() / 3)
                return
            seen = len(self.proxy.requests) if busy else seen
            time.sleep(0.1)
        raise SystemExit("the run makes no progress")

    def end_run(self, number: int = signal.SIGTERM) -> None:
        """Signals the run if it is alive, and checks its exit status and what it left."""
        if not (driver := self.driver):
            return
        if driver.poll() is None:
            self._expected |= {-number, 128 + number}
            driver.send_signal(number)
        if driver.wait(15) not in self._expected:
            raise SystemExit(f"a run ended with status {driver.returncode}")
        self.driver, self._expected, self._bad_node = None, {0}, None
        self.proxy.rule = lambda request: None
        for file in self._conditions.values():
            file.unlink(missing_ok=True)
        for tar in set(tars_below(self.output).values()) - self._checked:
            with Storage().open(tar.url) as stream:
                sum(1 for _ in read_samples(stream))  # A partial shard would raise.
            self._checked.add(tar)

    def finish(self) -> None:
        """The struck run ends by itself, and one more does what that had to leave."""
        for _ in range(2):
            self.driver = self.driver or self._launch()
            self.driver.wait(PATIENCE_SECONDS)
            self.end_run()

    def start_second_run(self) -> None:
        status = self._launch().wait(PATIENCE_SECONDS)
        if status != 3 and self.driver and self.driver.poll() is None:
            raise SystemExit(f"a second run exited {status} beside the first")

    def kill_worker(self, node: Any = None) -> None:
        nodes = [node] if node else list(self._conditions)
        workers = wait_until(lambda: _workers_on(nodes) or self._has_ended())
        if workers is not True:
            with suppress(psutil.NoSuchProcess):
                self.chance.choice(workers).kill()

    def lose_node(self) -> None:
        node = self.chance.choice(list(self._conditions))
        self.cluster.remove_node(node)
        del self._conditions[node]
        self._add_node()

    def spoil_gpu(self, condition: str) -> None:
        """It lasts until the run ends. The other node stays sound."""
        if self._bad_node not in self._conditions:
            self._bad_node = self.chance.choice(list(self._conditions))
        self._conditions[self._bad_node].write_text(condition)
        if condition == "wrong":
            self.kill_worker(self._bad_node)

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
        spoil(self.pick(self.output))

    def _has_ended(self) -> bool:
        return not self.driver or self.driver.poll() is not None

    def _add_node(self) -> None:
        file = self.folder / f"gpu-{time.monotonic_ns()}"
        node = self.cluster.add_node(num_cpus=1, num_gpus=1, env={CONDITION: str(file)})
        self._conditions[node] = file

    def _launch(self) -> subprocess.Popen[bytes]:
        self.runs += 1
        command = [*COMMAND, *self.arguments(self.output), str(self._job)]
        with open(self._log, "ab") as log:
            options = ["--address", self.cluster.address, "--workers", "2"]
            self._started.append(subprocess.Popen(command + options, stdout=log, stderr=log))
        return self._started[-1]


def _workers_on(nodes: list[Any]) -> list[psutil.Process]:
    workers = []
    for node in nodes:
        for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
            with suppress(psutil.Error):
                workers += [process] if "WorkerActor" in " ".join(process.cmdline()) else []
    return workers


def _flip_a_byte(url: str) -> None:
    Storage().put(url, Storage().read(url).replace(b"caption", b"Caption", 1))


Fault = Callable[[FaultInjector], None]

FAULTS: dict[str, Fault] = {
    "worker killed": FaultInjector.kill_worker,
    "node lost": FaultInjector.lose_node,
    "GPU fails": lambda injector: injector.spoil_gpu("failing"),
    "GPU gives wrong ids": lambda injector: injector.spoil_gpu("wrong"),
    "second run": FaultInjector.start_second_run,
    "5xx and throttling": lambda injector: injector.misbehave([500, 503], 1.5, 0.5),
    "resets and lost replies": lambda injector: injector.misbehave(["cut", "lose-reply"], 1.5, 0.5),
    "storage away": lambda injector: injector.misbehave(["reset"], 3, 1),
    "read hangs": FaultInjector.hang_a_read,
    "input replaced": lambda injector: injector.put_input(injector.pick(injector.input)),
    "output deleted": lambda injector: injector.spoil_output(Storage().remove),
    "output changed": lambda injector: injector.spoil_output(_flip_a_byte),
}
SIGNALS: dict[str, Fault] = {
    "driver killed": lambda injector: injector.end_run(signal.SIGKILL),
    "SIGTERM": lambda injector: injector.end_run(signal.SIGTERM),
    "SIGINT": lambda injector: injector.end_run(signal.SIGINT),
}
