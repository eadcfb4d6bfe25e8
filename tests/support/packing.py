"""Packs samples of known ids, and reads them back as a language model would see them."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from pipeline.output.codec import PackedSequence
from tests.support.corpus import read_samples
from tests.support.training import OFFSET, grid_members, image_marks, write_text_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT_MARKS = ["<|im_start|>", "<|im_end|>", "<s>", "<img>"]


def write_chat_tokenizer(folder, template=CHATML, tokenizer=None, **settings):
    folder = write_text_tokenizer(folder, [*image_marks(), *CHAT_MARKS], tokenizer)
    settings = {"chat_template": template, "bos_token": "<s>", "eos_token": "<eos>", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def sample_of(value, grids=()):
    """With `value` as its JSON, and numbered images."""
    fields = {"json": json.dumps(value).encode()}
    for number, grid in enumerate(grids):
        fields |= grid_members(f"{number}.tokens", np.array(grid))
    return fields


def sequences_in(folder):
    for path in sorted(Path(folder).rglob("*.tar")):
        with path.open("rb") as file:
            yield from (PackedSequence.decode(sample.fields) for sample in read_samples(file))


def packed_samples(folder):
    """By key: the ids and the loss mask, with a document's pieces joined as they are read."""
    ids, loss = defaultdict(list), defaultdict(list)
    for sequence in sequences_in(folder):
        for source in sequence.sources:
            own = slice(source["start"], source["start"] + source["length"])
            ids[source["key"]] += sequence.input_ids[own].tolist()
            if sequence.loss_mask is not None:
                loss[source["key"]] += sequence.loss_mask[own].tolist()
    return {key: (ids[key], loss[key]) for key in ids}


def unpack(ids, text_tokenizer):
    """Texts, and grids in LLaDA2.0-Uni's layout as lists of rows."""
    tokenizer = Tokenizer.from_file(str(text_tokenizer / "tokenizer.json"))
    opening, parts = tokenizer.token_to_id("<|image|>"), []
    while opening in ids:
        start = ids.index(opening)
        names = [tokenizer.id_to_token(token) for token in ids[start + 1 : start + 4]]
        rows, columns = (int(name.removeprefix("<|reserved_token_")[:-2]) for name in names[:2])
        end = start + 4 + rows * columns
        assert (names[2], tokenizer.id_to_token(ids[end])) == ("<boi>", "<|/image|>")
        grid = np.reshape(ids[start + 4 : end], (rows, columns)) - OFFSET
        parts += [tokenizer.decode(ids[:start], False), grid.tolist()]
        ids = ids[end + 1 :]
    return [part for part in (*parts, tokenizer.decode(ids, False)) if part]


def edit_manifest(folder, **changes):
    path = Path(folder) / "_meta/dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder
