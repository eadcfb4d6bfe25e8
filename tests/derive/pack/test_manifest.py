from pathlib import Path

import pytest

from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.output.packed import PackedVocabulary
from tests.support.commands import shardtok_here
from tests.support.training import CODES, OFFSET, PAD, make_output, write_text_tokenizer


def vocabulary(folder):
    return PackedVocabulary.of(read_manifest(Output.at(str(folder))))


@pytest.mark.parametrize(("stated", "size"), [(None, OFFSET + CODES), (4096, 4096)])
def test_the_manifest_gives_the_vocabulary_and_the_text_tokenizer(tmp_path, stated, size):
    text = write_text_tokenizer(tmp_path / "text", vocab_size=stated)
    tokens, packed = make_output(tmp_path / "tokens", [2]), tmp_path / "packed"
    flags = "--length", 64, "--text-tokenizer", text, "--executor", "inline"
    assert shardtok_here("pack", tokens, "--to", packed, *flags).returncode == 0
    assert vocabulary(packed) == PackedVocabulary(size, OFFSET, PAD, str(text))


def test_a_released_pack_gives_what_its_recipe_holds():
    released = Path(__file__).parents[2] / "fixtures/format-1/packed"
    assert vocabulary(released) == PackedVocabulary(1064, 1000, 1, None)
