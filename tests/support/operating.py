"""Outputs for the operator's tools: real ones, forged ones, and ones with a dead run's lease."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pipeline
from pipeline.output.layout import Output
from pipeline.output.ledger import Ledger
from pipeline.output.manifest import read_manifest
from pipeline.output.receipt import output_version, receipt_path
from pipeline.output.state import read_state
from pipeline.output.writer import OutputWriter
from tests.support.corpus import read_tar, write_tar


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
    manifest = read_manifest(output)
    state = read_state(output, manifest)
    receipt, members = state.receipt(shard), read_tar(folder / shard)
    change(members)
    data = write_tar(folder / shard, members).read_bytes()
    (folder / receipt_path(shard, state.ledger.done[shard].key)).unlink()
    forged = replace(
        receipt,
        output_size=len(data),
        output_sha256=hashlib.sha256(data).hexdigest(),
        output_version=output_version({shard: output.storage.stat(output.path(shard))}),
    )
    writer = OutputWriter(output, lambda: None)
    writer.put_receipt(forged, manifest.fingerprint)
    writer.publish(read_state(output, manifest, Ledger()))


def leave_lease(folder, **holder):
    """What a run leaves that did not end."""
    (folder / "_meta/leases/00000099.json").write_text(json.dumps(holder))
