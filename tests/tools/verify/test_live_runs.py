"""Verification at every step of a run, and a run at every step of a verification."""

import itertools
import threading
from dataclasses import dataclass, replace

import pytest

from pipeline.execution.driver import execute
from pipeline.job.tools import VerifyOptions
from pipeline.output.layout import Output
from pipeline.output.manifest import find_manifest
from pipeline.storage import Storage
from pipeline.tokenize.task import tokenize_task
from pipeline.tools.verify.verdict import verify_output
from tests.support.commands import shardtok_here
from tests.support.corpus import make_corpus, sample_members, write_tar
from tests.support.operating import job_for, leave_lease, tokenize


@pytest.fixture
def corpus(tmp_path):
    return make_corpus(tmp_path / "corpus", shards=3, samples=2)


def test_no_state_that_a_run_passes_through_is_damage(corpus, tiny_model, tmp_path):
    output, verdicts, turn = Output.at(str(tmp_path / "tokens")), [], threading.RLock()

    @dataclass(frozen=True)
    class Watched(Storage):
        def write(self, *arguments):
            return self.then_verify(super().write, *arguments)

        def remove(self, url):
            return self.then_verify(super().remove, url)

        def then_verify(self, write, *arguments):
            with turn:
                result = write(*arguments)
                if find_manifest(output):
                    verdicts.append(
                        (arguments[0], verify_output(output, Storage(), VerifyOptions()).faults)
                    )
                return result

    def run(**options):
        task = tokenize_task(job_for(corpus, tiny_model, **options))
        assert execute(replace(task, output=replace(output, storage=Watched()))).exit_status == 0

    run()
    write_tar(corpus / "00000.tar", sample_members(7, 9))
    (corpus / "00001.tar").touch()
    (corpus / "00002.tar").unlink()
    write_tar(corpus / "new.tar", sample_members(8, 1))
    run(prune=True)
    assert len(verdicts) > 30
    assert [verdict for verdict in verdicts if verdict[1]] == []


def test_a_run_between_any_two_requests_raises_no_alarm(corpus, tiny_model):
    folder = tokenize(corpus, tiny_model)
    for moment in itertools.count():
        requests = itertools.count()

        def redo_a_shard(_, moment=moment, requests=requests):
            if next(requests) == moment:
                write_tar(corpus / "00001.tar", sample_members(moment, 1 + moment % 2 * 3))
                tokenize(corpus, tiny_model)

        output = Output(str(folder), Storage(on_activity=redo_a_shard))
        assert verify_output(output, Storage(), VerifyOptions()).faults == [], moment
        if next(requests) <= moment:
            break
    assert moment > 10


def test_an_unreleased_lease_does_not_hide_real_damage(corpus, tiny_model):
    output = tokenize(corpus, tiny_model)
    leave_lease(output, host="far")
    (output / "00000.tar").unlink()
    next((output / "_meta/receipts").glob("00001.tar.*")).unlink()
    (output / "00002.tar").write_bytes((output / "00001.tar").read_bytes())
    damaged = shardtok_here("verify", output, "--json").json["damaged"]
    assert damaged == ["00000.tar", "00001.tar", "00002.tar"]
