import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.model.generate import generate_checkpoint
from tests.support.checkpoints import edited_tensors, weights_path
from tests.support.commands import free_ports
from tests.support.hub import stand_in_hub

WEIGHTS = "image_tokenizer/image_tokenizer.safetensors"
PRELUDE = """
import json, pickle, sys
from pipeline.errors import UsageError
from pipeline.model.source import locate_model
try:
    {}
except UsageError as error:
    result = str(error)
print(json.dumps(result))
"""
FETCH = (
    "s = locate_model({!r}); p = s.folder.fetch(s.weight_files[0]); result = [s.name, s.digest()]"
)
IMPATIENT = "from pipeline.storage import retry; retry.FIRST_CONTACT_SECONDS = 0; "


@pytest.fixture
def hub(tmp_path, model):
    (model / "config.json").write_text("{}")
    (model / "language-model.safetensors").write_bytes(b"tens of GB")
    with stand_in_hub(tmp_path / "home") as hub:
        hub.commit = hub.publish("org/name", model)
        hub.digest = hashlib.sha256(weights_path(model).read_bytes()).hexdigest()
        yield hub


def ask(hub, statements, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE.format(statements)],
        env=os.environ | hub.environment | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_driver_pins_checks_and_digests_without_the_weights_or_torch(hub):
    script = "s = locate_model('org/name'); s.check(); "
    script += "result = [s.name, s.digest(), 'torch' in sys.modules]"
    assert ask(hub, script) == [f"org/name@{hub.commit}", hub.digest, False]
    assert hub.downloads == [
        "image_tokenizer/config.json",
        "image_tokenizer/preprocessor_config.json",
    ]


def test_the_driver_finds_a_missing_tensor_without_the_weights(hub, model):
    with edited_tensors(model) as tensors:
        del tensors["model.vqmodel.quant_conv.bias"]
    hub.publish("org/name", model, "refs/pr/1")
    assert "quant_conv.bias" in ask(hub, "locate_model('org/name@refs/pr/1').check()")
    assert WEIGHTS not in hub.downloads


def test_a_worker_gets_the_pinned_commit_and_checks_its_digest(hub, model, tmp_path):
    pinned = str(tmp_path / "source.pickle")
    ask(hub, f"result = pickle.dump(locate_model('org/name'), open({pinned!r}, 'wb'))")
    generate_checkpoint(model, seed=1)
    assert hub.publish("org/name", model) != hub.commit
    script = f"""from pipeline.model.llada.engine import Engine
    source = pickle.load(open({pinned!r}, "rb"))
    Engine(source, digest={hub.digest!r})
    print("loaded", file=open({pinned!r}, "w"))
    with open(source.folder.fetch(source.weight_files[0]), "r+b") as file:
        file.seek(-4, 2), file.write(b"rust")
    Engine(source, digest={hub.digest!r})"""
    assert f"not {hub.digest}. Replace {hub.cache.resolve()}" in ask(hub, script)
    assert (tmp_path / "source.pickle").read_text() == "loaded\n"
    assert all(path.startswith("image_tokenizer/") for path in hub.downloads)


def test_several_processes_download_once(hub):
    hub.seconds_for_weights = 1.5
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: ask(hub, FETCH.format("org/name")), range(3)))
    assert results == [[f"org/name@{hub.commit}", hub.digest]] * 3
    assert hub.downloads.count(WEIGHTS) == 1


def test_without_the_hub_the_cached_copy_is_used(hub):
    dead = f"http://127.0.0.1:{free_ports(1)[0]}"
    assert "hub gave no answer" in ask(hub, IMPATIENT + FETCH.format("org/name"), HF_ENDPOINT=dead)
    assert "offline" in ask(hub, FETCH.format("org/name"), HF_HUB_OFFLINE="1")
    online = ask(hub, FETCH.format("org/name"))
    hub.revisions.clear()
    assert ask(hub, FETCH.format("org/name"), HF_HUB_OFFLINE="1") == online
    assert ask(hub, FETCH.format(f"org/name@{hub.commit}"), HF_ENDPOINT=dead) == online


def test_the_folder_may_be_named_or_be_the_top_of_its_repository(hub, model):
    hub.publish("org/bare", model / "image_tokenizer")
    script = "result = [locate_model(m).digest() for m in ('org/bare', 'org/name/image_tokenizer')]"
    assert ask(hub, script) == [hub.digest] * 2


def test_the_version_differs_by_folder_and_by_commit(hub, tmp_path):
    for seed, name in enumerate("ab"):
        generate_checkpoint(tmp_path / "two" / name, seed=seed)
    hub.publish("org/two", tmp_path / "two")
    generate_checkpoint(tmp_path / "two" / "a", seed=2)
    hub.publish("org/two", tmp_path / "two", "next")
    script = "result = [locate_model('org/two/' + m).version for m in ('a', 'a', 'b', 'a@next')]"
    first, again, *others = ask(hub, script)
    assert first == again and len({first, *others}) == 3


def test_a_503_from_the_hub_passes(hub):
    failed = set()

    def fail_each_kind_once(path):
        kind = path.startswith("/api"), path.endswith(WEIGHTS)
        return None if kind in failed else failed.add(kind) or 503

    hub.rule = fail_each_kind_once
    script = "s = locate_model('org/name'); s.check(); result = s.digest()"
    assert (ask(hub, script), len(failed)) == (hub.digest, 3)


def test_a_hub_that_stays_down_is_no_usage_error(hub):
    hub.rule = lambda path: 503
    script = f"""{IMPATIENT}import pipeline
    try:
        locate_model("org/name")
    except pipeline.ShardtokError as error:
        result = [error.exit_status, "HTTP 503" in str(error)]"""
    assert ask(hub, script) == [1, True]


def test_an_unknown_revision_is_named(hub):
    message = ask(hub, "locate_model('org/name@v9')")
    assert "org/name@v9" in message and "404" in message
