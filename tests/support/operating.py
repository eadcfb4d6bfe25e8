"""Commands in this process, which spares each a start of Python and torch."""

import contextlib
import hashlib
import io
import json
import logging
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pipeline
from pipeline.cli.app import main
from pipeline.output.commit import put_receipt
from pipeline.output.layout import Output
from pipeline.output.ledger import Ledger
from pipeline.output.receipt import output_version, receipt_path
from pipeline.output.survey import take_survey
from pipeline.output.upkeep import publish
from tests.support.commands import Finished
from tests.support.corpus import read_tar, write_tar


def call(*arguments):
    out, errors, log, status = io.StringIO(), io.StringIO(), logging.getLogger("pipeline"), 0
    logging_was = log.handlers, log.propagate, log.level
    with (
        patch("sys.argv", ["shardtok", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        try:
            main()
        except SystemExit as end:
            status = end.code
        finally:
            log.handlers, log.propagate = logging_was[:2]
            log.setLevel(logging_was[2])
    return Finished(arguments, status, out.getvalue(), errors.getvalue())


def job_for(corpus, model, **options):
    output = options.pop("output", None) or Path(corpus).with_name("tokens")
    return pipeline.Job(input=corpus, output=output, model=model, executor="inline", **options)


def tokenize(corpus, model, **options):
    """Returns the output, which lies beside the corpus."""
    job = job_for(corpus, model, **options)
    pipeline.run(job)
    return job.output if "://" in job.output else Path(job.output)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def forge(folder, shard, change):
    """As a faulty worker would: other members, under a receipt that has their checksum."""
    output = Output.at(str(folder))
    dataset = output.dataset()
    survey = take_survey(output, dataset)
    receipt, members = survey.receipt(shard), read_tar(folder / shard)
    change(members)
    data = write_tar(folder / shard, members).read_bytes()
    (folder / receipt_path(shard, survey.ledger.done[shard].key)).unlink()
    forged = replace(
        receipt,
        output_size=len(data),
        output_sha256=hashlib.sha256(data).hexdigest(),
        output_version=output_version({shard: output.storage.stat(output.path(shard))}),
    )
    put_receipt(output, dataset.fingerprint, forged, lambda: None)
    publish(take_survey(output, dataset, Ledger()), lambda: None)


def leave_lease(folder, **holder):
    """What a run leaves that did not end."""
    (folder / "_meta/leases/00000099.json").write_text(json.dumps(holder))
