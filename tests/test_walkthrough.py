"""Runs docs/walkthrough.md as it is written, with a tiny model and a generated text tokenizer."""

import json
import math
import re
import shlex
from pathlib import Path

import pipeline
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, write_tar
from tests.support.tables import keys_in, write_list
from tests.support.training import write_text_tokenizer

PAGE = (Path(__file__).parent.parent / "docs/walkthrough.md").read_text()


def download(shard):
    """As img2dataset leaves a shard. Sample 0 is too narrow, and 3 is a copy of 2."""
    members = {}
    for index in range(6):
        key = f"{shard:05d}{index:04d}"
        size = (300, 256) if index else (200, 256)
        members[f"{key}.jpg"] = image_bytes(shard * 10 + index - (index == 3), size)
        members[f"{key}.txt"] = f"caption {key}".encode()
        members[f"{key}.json"] = json.dumps({"url": f"https://example.org/{key}"}).encode()
    write_tar(f"images/{shard:05d}.tar", members)
    Path(f"images/{shard:05d}.parquet").write_bytes(b"PAR1")
    Path(f"images/{shard:05d}_stats.json").write_text('{"successes": 6}')


def packed_keys():
    sequences = pipeline.TokenDataset("packed")
    return sorted(source["key"] for each in sequences for source in each["sources.json"])


def test_the_walkthrough(tmp_path, tiny_model, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)
    text = write_text_tokenizer(tmp_path / "text")
    for shard in range(3):
        download(shard)
    encoded, names = 0, {}
    for section in PAGE.split("\n## "):
        if section.startswith("Add more images"):
            download(3)
        if section.startswith("Take images down"):
            before = packed_keys()
            write_list(Path("takedown.txt"), f"https://example.org/{before[0]}")
        for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
            if language == "yaml":
                Path("job.yaml").write_text(f"{code}model: {tiny_model}\n")
            elif language == "python":
                exec(code, names)
            for line in code.splitlines() if language == "sh" else ():
                words = shlex.split(line.replace("inclusionAI/LLaDA2.0-Uni", str(text)))[1:]
                inline = ["--executor", "inline"] * (words[0] in ("run", "select", "pack"))
                done = shardtok_here(*words, *inline, "--json")
                assert done.returncode == 0, f"{line}\n{done.stderr}"
                encoded += done.json["run"]["images"] if words[0] == "run" else 0
    assert encoded == 24
    assert math.isfinite(names["loss"].item())
    assert packed_keys() == keys_in("train") == before[1:]
    assert len(before) + len(keys_in("val")) == 16
