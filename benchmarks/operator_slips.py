"""The faults of `chaos.py` that an operator makes between runs.

Each starts from a finished output, runs the command while things are wrong, and puts them right.
Afterwards the output must be whole again without the encoder.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.chaos_device import spoilable_device
from benchmarks.fault_injection import Fault, FaultInjector, tars_below
from pipeline.storage import Storage, parent
from tests.support.commands import shardtok_here


def run(injector: FaultInjector, *flags: str, status: int = 0) -> Any:
    """In this process, which spares the start of a cluster's workers. The last flag counts."""
    injector.runs += 1
    with spoilable_device():
        arguments = injector.arguments(injector.output)
        done = shardtok_here(*arguments, "--executor", "inline", "--json", *flags)
    require(done.returncode == status, f"a run ended with status {done.returncode}: {done.stderr}")
    return done


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise SystemExit(complaint)


def make_slip(injector: FaultInjector, slip: Fault) -> None:
    """The output must be finished, and no run alive."""
    before = _contents(injector)
    slip(injector)
    result = run(injector).json
    require(result["run"]["images"] == 0, f"images were encoded again: {result['run']}")
    require(result["shards"]["total"] == injector.shards, f"wrong shards: {result['shards']}")
    require(_contents(injector) == before, "the output's tars have changed")


def _contents(injector: FaultInjector) -> list[tuple[int, str]]:
    """On S3 a version is a checksum, so it does not depend on a tar's name or time."""
    return sorted((tar.size, tar.version) for tar in tars_below(injector.output).values())


def _move(source: str, target: str, ending: str = "") -> None:
    for path, file in Storage().list(source).items():
        if path.endswith(ending):
            Storage().move(file, f"{target}/{path}")


@contextmanager
def _away(injector: FaultInjector, folder: str, ending: str = "") -> Iterator[None]:
    _move(folder, f"{injector.output}-away", ending)
    yield
    _move(f"{injector.output}-away", folder)


def _remove(folder: str) -> None:
    for file in Storage().list(folder).values():
        Storage().remove(file.url)


def cut_inputs(injector: FaultInjector) -> None:
    before, folder = _contents(injector), parent(injector.pick(injector.input))
    whole = {file.url: Storage().read(file.url) for file in tars_below(folder).values()}
    for url, data in whole.items():
        Storage().put(url, data[: injector.chance.choice([0, 700])])
    run(injector, status=1)
    require(_contents(injector) == before, "cut inputs cost their finished shards")
    for url, data in whole.items():
        Storage().put(url, data)


def move_to_another_corpus(injector: FaultInjector) -> None:
    """It has files of the same names and sizes."""
    root = f"{injector.output}-other"
    other = injector.input.replace(injector.root, root, 1)
    for path, file in sorted(tars_below(injector.input).items())[:4]:
        Storage().put(f"{other}/{path}", Storage().read(file.url).replace(b"caption", b"Caption"))
    own = injector.input, injector.root
    injector.input, injector.root = other, root
    run(injector, "--input-moved", status=2)
    injector.input, injector.root = own
    _remove(root)


def widen_root(injector: FaultInjector) -> None:
    injector.root = parent(injector.root)


def rename_folder(injector: FaultInjector) -> None:
    folder = parent(injector.pick(injector.input))
    _move(folder, f"{folder}-renamed")


def hide_tars(injector: FaultInjector) -> None:
    with _away(injector, parent(injector.pick(injector.output)), ".tar"):
        run(injector, "--limit", "1")


def lose(path: str) -> Callable[[FaultInjector], None]:
    def slip(injector: FaultInjector) -> None:
        for name, file in Storage().list(f"{injector.output}/_meta").items():
            if name.startswith(path):
                Storage().remove(file.url)
        shardtok_here("verify", injector.output, "--repair")

    return slip


def nest_an_output(injector: FaultInjector) -> None:
    inner, source = f"{injector.output}/inner", injector.pick(injector.input)
    arguments = "--input", source, "--output", inner, "--model", injector.model
    with spoilable_device():
        shardtok_here("run", *arguments, "--executor", "inline")
    before = tars_below(inner)
    run(injector, "--prune")
    require(before and tars_below(inner) == before, "the inner output has lost its shard")
    _remove(inner)


def prune_while_unmounted(injector: FaultInjector) -> None:
    with _away(injector, parent(injector.pick(injector.input))):
        run(injector, "--prune")
        require(len(tars_below(injector.output)) < injector.shards, "nothing was pruned")


def save_model_again(injector: FaultInjector) -> None:
    from safetensors.torch import load_file, save_file

    for file in injector.model.rglob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors, file, {"format": "pt", "saved": str(injector.runs)})


def edit_card(injector: FaultInjector) -> None:
    card, note = f"{injector.output}/README.md", f"\nA note after run {injector.runs}.\n".encode()
    Storage().put(card, Storage().read(card) + note)
    run(injector)
    require(note in Storage().read(card), "an edit of the dataset card was overwritten")


SLIPS: dict[str, Fault] = {
    "inputs cut": cut_inputs,
    "--input-moved to another corpus": move_to_another_corpus,
    "wider --input-root": widen_root,
    "input folder renamed": rename_folder,
    "output tars away": hide_tars,
    "receipts lost": lose("receipts/"),
    "manifest lost": lose("dataset.json"),
    "output inside the output": nest_an_output,
    "--prune with an empty mount": prune_while_unmounted,
    "model saved again": save_model_again,
    "card edited": edit_card,
}
