"""A careless operator, and a model of what the corpus and its output must then hold.

A content is one input shard's bytes, known by a number. Each lies in at most one place.
"""

import io
import itertools
import json
import os
import random
import shutil
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import pipeline
from pipeline.errors import LeaseError
from pipeline.storage import Storage
from tests.support.corpus import read_tar, tar_bytes
from tests.support.standin import SimulatedEncoder, simulate

FOLDERS, FILES = ("a", "b", "c"), ("0.tar", "1.tar", "2.tar")
SMALL_RECORDS = "_meta/dataset.json", "_meta/runs", "index.json", "sizes.json", "README.md"
LEDGER, RECEIPTS, TRASH = "_meta/ledger.jsonl.gz", "_meta/receipts", "_meta/trash"


@cache
def shard_of(content):
    """One or two samples. An image's colour, and so its id, is the content's number."""
    image = io.BytesIO()
    Image.new("RGB", (32, 32), (content, 0, 0)).save(image, "PNG")
    return tar_bytes({f"{key}.png": image.getvalue() for key in keys_of(content)})


def keys_of(content):
    return [f"{content}_{number}" for number in range(1 + content % 2)]


def content_of(path):
    """Of an output tar, which must hold all its samples with the right ids."""
    grids = {name: data for name, data in read_tar(path).items() if name.endswith(".npy")}
    content = int(min(grids).partition("_")[0])
    assert list(grids) == [f"{key}.tokens.npy" for key in keys_of(content)]
    assert {int(np.frombuffer(data[-2:], "<u2")[0]) for data in grids.values()} == {content}
    return content


class Operator:
    def __init__(self, folder, model, seed):
        self.folder, self.out, self.model = Path(folder), Path(folder, "out"), model
        self.random, self.numbers = random.Random(seed), itertools.count(1)
        self.root = self.folder / "first/x/y"
        self.inputs = {}
        """The content of each input, by its name below the root."""
        self.cut, self.spare, self.unmounted, self.away = set(), [], {}, {}
        self.finished = set()
        """The contents whose ids the output or its trash must hold, unless their tar is away."""
        self.redone = set()
        """The contents that were encoded again while their tar was away."""
        self.unrecorded = set()
        """Since the last whole run: `RECEIPTS`, or `LEDGER` if it is lost or behind."""
        self.log, self.encoded, self.clock = [], [], itertools.count(1)
        # A run needs an input, so this one is never touched.
        self.anchor = "anchor.tar"
        self._write(self.anchor, 0)
        self.run()

    def act(self):
        """Does one action that is possible now."""
        names, weights = zip(*ACTIONS.items(), strict=True)
        while True:
            (name,) = self.random.choices(names, weights)
            self.log.append(name)
            if getattr(self, name)() is not False:
                return name
            self.log.pop()

    def add(self):
        return bool(name := self._free_name()) and self._write(name, self._some_content())

    def change(self):
        if not (name := self._some_input()):
            return False
        content = self._some_content()
        self.spare.append(self.inputs[name])
        return self._write(name, content)

    def cut_input(self):
        if not (name := self._some_input()):
            return False
        os.truncate(self.root / name, self.random.choice([0, 700]))
        self.cut.add(self.inputs[name])
        return True

    def restore(self):
        """Copies an input again, which gives it a new time."""
        names = [name for name, content in self.inputs.items() if content in self.cut]
        name = self.random.choice(names) if names else self._some_input()
        return bool(name) and self._write(name, self.inputs[name])

    def delete(self):
        if not (name := self._some_input()):
            return False
        (self.root / name).unlink()
        self.spare.append(self.inputs.pop(name))
        return True

    def rename(self):
        old, new = self._some_input(), self._free_name()
        return bool(old and new) and self._rename(old, new)

    def swap(self):
        first, second = self._some_input(), self._some_input()
        if first == second:
            return False
        for old, new in ((first, "swap"), (second, first), ("swap", second)):
            self._rename(old, new)
        return True

    def rename_folder(self):
        name, new = self._some_input(), self.random.choice(FOLDERS)
        if not name or new in self.unmounted or self._in_folder(new):
            return False
        for each in self._in_folder(os.path.dirname(name)):
            self._rename(each, f"{new}/{os.path.basename(each)}")
        return True

    def unmount(self):
        """Leaves an empty mount point."""
        if not (name := self._some_input()):
            return False
        folder = os.path.dirname(name)
        self.unmounted[folder] = {each: self.inputs.pop(each) for each in self._in_folder(folder)}
        for each in self.unmounted[folder]:
            (self.root / each).unlink()
        return True

    def mount(self):
        if not self.unmounted:
            return False
        for name, content in self.unmounted.popitem()[1].items():
            self._write(name, content)
        return True

    def move_corpus(self):
        self.run()
        if 2 * sum(content in self.cut for content in self.inputs.values()) >= len(self.inputs):
            return True
        moved = self.folder / f"moved{next(self.clock)}/x/y"
        moved.parent.mkdir(parents=True)
        self.root = self.root.rename(moved)
        return self._run_twice(input_moved=True)

    def widen_root(self):
        if self.away or self.root.parent == self.folder:
            return False
        self.run()
        head, self.root = f"{self.root.name}/", self.root.parent
        self.anchor = head + self.anchor
        self.inputs = {head + name: content for name, content in self.inputs.items()}
        self.unmounted = {
            head + folder: {head + name: content for name, content in inputs.items()}
            for folder, inputs in self.unmounted.items()
        }
        return self._run_twice(input_root=self.root)

    def hide_output(self):
        if not (names := sorted(self._tars().keys() - {self.anchor})) or self.unrecorded:
            return False
        path = self.out / self.random.choice(names)
        self.away[path] = content_of(path), path.read_bytes()
        path.unlink()
        return True

    def return_output(self):
        if not self.away:
            return False
        path, (_, data) = self.away.popitem()
        return path.write_bytes(data)

    def lose_a_record(self):
        """Receipts and ledger stand in for each other, so only one of the two is lost at a time."""
        path = self.random.choice([*SMALL_RECORDS, LEDGER, LEDGER, RECEIPTS, RECEIPTS, TRASH])
        if path in (LEDGER, RECEIPTS) and self.unrecorded - {path}:
            return False
        # The receipt is all that is left of a tar that is away.
        if (path == RECEIPTS and self.away) or (path == TRASH and LEDGER in self.unrecorded):
            return False
        self.unrecorded |= {path} & {LEDGER, RECEIPTS}
        with suppress(FileNotFoundError):
            (shutil.rmtree if (self.out / path).is_dir() else os.unlink)(self.out / path)
        if path == TRASH:
            self.finished &= {*self._tars().values(), *self._away_contents()}
        return True

    def repair(self):
        pipeline.verify(self.out, repair=True)
        self._check_nothing_is_lost()
        assert pipeline.verify(self.out).faults == []

    def prune(self):
        self.run(prune=True)
        assert self._tars().keys() <= self.inputs.keys()

    def trial(self):
        self._run(limit=1)

    def kill(self, **options):
        """From some moment on, the run changes no file."""
        changes, moment = itertools.count(), self.random.randrange(16)
        options = options or {"prune": self.random.random() < 0.4}
        self.log.append((moment, options))

        def dying(method):
            def call(storage, place, *more):
                if "/leases/" not in str(place) and next(changes) >= moment:
                    raise LeaseError("killed")
                return method(storage, place, *more)

            return call

        methods = {name: dying(getattr(Storage, name)) for name in ("write", "move", "remove")}
        with mock.patch.multiple(Storage, **methods), suppress(LeaseError):
            self._run(**options)
        self.unrecorded.add(LEDGER)

    def run(self, **options):
        summary = self._run(**options)
        self.unrecorded.clear()
        sound = {name: c for name, c in self.inputs.items() if c not in self.cut}
        failed = {each["shard"] for each in summary.failed if each["reason"] != "lost_shard"}
        assert failed == self.inputs.keys() - sound.keys()
        tars, index = self._tars(), json.loads((self.out / "index.json").read_text())
        assert sound.items() <= tars.items()
        assert [row["url"] for row in index["shardlist"]] == sorted(tars)
        once = [c for name, c in tars.items() if c not in self.redone or name in sound]
        assert len(once) == len(set(once)), "samples are doubled"
        assert summary.samples["written"] == sum(len(keys_of(c)) for c in tars.values())

    def _run_twice(self, **options):
        self.kill(**options)
        self.run(**options)
        return True

    def _run(self, **options):
        threads, encoded = set(threading.enumerate()), self.encoded
        encoded.clear()

        class Counting(SimulatedEncoder):
            def encode_pixels(self, images):
                encoded.extend(int(image[0, 0, 0]) for image in images)
                return super().encode_pixels(images)

        places = {"input": self.root, "output": self.out, "model": self.model}
        try:
            return simulate(Counting, view="square:32", executor="inline", **places, **options)
        finally:
            # The threads of a killed run must not write once storage works again.
            for thread in set(threading.enumerate()) - threads:
                thread.join(60)
                assert not thread.is_alive(), thread
            again = self.finished.intersection(encoded)
            assert again <= self._away_contents() | self.redone, "a shard was encoded twice"
            self.redone |= again
            self._check_nothing_is_lost()

    def _check_nothing_is_lost(self):
        # The operator does not put a tar back over a newer one.
        for path in [path for path in self.away if path.exists()]:
            self.finished.discard(self.away.pop(path)[0])
        here = {*self._tars().values(), *map(content_of, self.out.glob(f"{TRASH}/*.shard"))}
        assert self.finished <= here | self._away_contents(), "finished work is lost"
        self.finished |= here

    def _tars(self):
        return {str(p.relative_to(self.out)): content_of(p) for p in self.out.rglob("*.tar")}

    def _away_contents(self):
        return {content for content, _ in self.away.values()}

    def _some_input(self):
        names = sorted(self.inputs.keys() - {self.anchor})
        return self.random.choice(names) if names else None

    def _some_content(self):
        if self.spare and self.random.random() < 0.6:
            return self.spare.pop(self.random.randrange(len(self.spare)))
        return next(self.numbers)

    def _free_name(self):
        folder = self.random.choice(FOLDERS)
        name = f"{folder}/{self.random.choice(FILES)}"
        return None if folder in self.unmounted or name in self.inputs else name

    def _in_folder(self, folder):
        return [n for n in self.inputs if os.path.dirname(n) == folder and n != self.anchor]

    def _write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(shard_of(content))
        os.utime(path, (0, next(self.clock)))
        self.inputs[name] = content
        self.cut.discard(content)
        return True

    def _rename(self, old, new):
        (self.root / new).parent.mkdir(exist_ok=True)
        (self.root / old).rename(self.root / new)
        self.inputs[new] = self.inputs.pop(old)
        return True


ACTIONS = {
    "add": 10,
    "change": 7,
    "cut_input": 5,
    "restore": 7,
    "delete": 5,
    "rename": 6,
    "swap": 4,
    "rename_folder": 4,
    "unmount": 3,
    "mount": 6,
    "move_corpus": 1,
    "widen_root": 1,
    "hide_output": 4,
    "return_output": 8,
    "lose_a_record": 8,
    "repair": 2,
    "prune": 4,
    "trial": 1,
    "kill": 9,
    "run": 6,
}
"""By method of `Operator`, how often it is drawn."""
