import json
from datetime import date
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import pipeline
from pipeline.errors import UsageError
from tests.support.commands import shardtok, shardtok_here
from tests.support.corpus import shard_bytes
from tests.support.packing import (
    CHATML,
    packed_samples,
    sample_of,
    sequences_in,
    unpack,
    write_chat_tokenizer,
)
from tests.support.training import OFFSET, write_output, write_text_tokenizer

TEMPLATES = {
    "chatml": CHATML,
    "trimmed, with a date": (
        "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}"
        "<|im_start|>{{ m.role | upper }}\n\n{{ m.content | trim }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>ASSISTANT\n\n{% endif %}"
    ),
    "no mark before a turn's text": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ ' ' + m.content.strip() + eos_token }}{% else %}[INST] {{ m.content }} [/INST]"
        "{% endif %}{% endfor %}"
    ),
    "reads the text's start": (
        "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.content.startswith('The') %}!"
        "{% endif %}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    ),
    "generation blocks": (
        "{% for m in messages %}<|im_start|>{{ m.role }}: {% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    ),
}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " What is the cat doing?\n"},
    {"role": "assistant", "content": "The cat sleeps. 猫 🐈"},
    {"role": "user", "content": "The cat sleeps. 猫 🐈"},
    {"role": "assistant", "content": "Yes, it does."},
]
A, B = [[1, 2, 3], [4, 5, 6]], [[7], [8]]


def trained(kind="bytes"):
    """Its tokens reach across the edges of turns, unlike those of single bytes."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(
        special_tokens=["<eos>", "<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f"a {m['content']}\n\n" for m in MESSAGES], trainer)
    return tokenizer


def theirs(folder, messages, **options):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)


def learned(ids, loss, folder):
    runs = groupby(zip(ids, loss, strict=True), lambda pair: pair[1])
    return [unpack([token for token, _ in run], folder) for has_loss, run in runs if has_loss]


def chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_equals_apply_chat_template(tmp_path, pack_samples, name, kind):
    text = write_chat_tokenizer(tmp_path / "text", TEMPLATES[name], trained(kind))
    result = pack_samples({"k": sample_of({"messages": MESSAGES})}, chat="json.messages")
    ids, loss = packed_samples(result.output)["k"]
    assert ids == theirs(text, MESSAGES)["input_ids"]
    end = "<eos>" if "eos_token" in TEMPLATES[name] else "<|im_end|>"
    answers = [stretch.lstrip(" ") for (stretch,) in learned(ids, loss, text)]
    if name == "reads the text's start":  # what the template adds for an answer belongs to it
        answers[0] = answers[0].removeprefix("!:")
    assert answers == [f"The cat sleeps. 猫 🐈{end}", f"Yes, it does.{end}"]
    if name == "generation blocks":
        mask = theirs(text, MESSAGES, return_assistant_tokens_mask=True)["assistant_masks"]
        assert loss == list(map(bool, mask))


def test_a_published_chat_model_gives_its_own_ids(tmp_path, pack_samples):
    from huggingface_hub import hf_hub_download

    try:
        files = ["tokenizer.json", "tokenizer_config.json"]
        for name in files:
            found = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    except Exception as error:
        pytest.skip(f"cannot download SmolLM2's tokenizer: {type(error).__name__}")
    tokenizer = Tokenizer.from_file(str(found / files[0]))
    text = write_text_tokenizer(tmp_path / "text", None, tokenizer, image_token_offset=60000)
    (text / files[1]).write_bytes((found / files[1]).read_bytes())
    result = pack_samples({"k": sample_of({"m": MESSAGES[1:]})}, chat="json.m")
    assert packed_samples(result.output)["k"][0] == theirs(text, MESSAGES[1:])["input_ids"]


def test_each_form_places_every_image_and_turn(tmp_path, pack_samples):
    text = write_chat_tokenizer(tmp_path / "text")
    pairs = [("user", "<image><image>Which?"), ("assistant", "This."), ("user", "Why?")]
    pairs.append(("assistant", "So."))
    who = {"user": "human", "assistant": "gpt"}
    plain = [{"role": role, "content": words} for role, words in pairs]
    parts = [{"type": "image"}, {"type": "image_url"}, {"type": "text", "text": "Which?"}]
    forms = {
        "llava": [{"from": who[role], "value": words} for role, words in pairs],
        "columns": {"from": [who[r] for r, _ in pairs], "value": [words for _, words in pairs]},
        "cauldron": [
            {"user": "Which?", "assistant": "This."},
            {"user": "Why?", "assistant": "So."},
        ],
        "messages": [{"role": "user", "content": parts}, *plain[1:]],
        "marked": plain,
        "string": json.dumps(plain),
    }
    result = pack_samples({k: sample_of({"c": v}, [A, B]) for k, v in forms.items()}, chat="json.c")
    found = packed_samples(result.output)
    assert list(found) == list(forms)
    for ids, loss in found.values():
        rest = "Which?<|im_end|>\n" + chatml(*pairs[1:])
        assert unpack(ids, text) == ["<|im_start|>user\n", A, B, rest]
        assert learned(ids, loss, text) == [["This.<|im_end|>"], ["So.<|im_end|>"]]
    for sequence in sequences_in(result.output):
        assert (sequence.loss_mask.dtype, sequence.loss_mask.shape) == (bool, (512,))
        assert not sequence.loss_mask[sequence.segments == 0].any()
        assert (sequence.parts[sequence.input_ids >= OFFSET] == 2).all()
    assert json.loads(Path(result.output, "_meta/dataset.json").read_text())["format"] == 2
    assert shardtok_here("verify", result.output).returncode == 0


PLACES_IMAGES = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<img>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("template", [CHATML, PLACES_IMAGES])
def test_images_follow_their_numbers_and_an_answers_image_is_learned(
    tmp_path, pack_samples, template
):
    text = write_chat_tokenizer(tmp_path / "text", template, image_token="<img>")
    grids = [[[number]] for number in range(12)]
    turns = [{"from": "human", "value": "<image>" * 11}, {"from": "gpt", "value": "<image> So."}]
    fields = dict(sorted(sample_of({"c": turns}, grids).items()))
    ids, loss = packed_samples(pack_samples({"k": fields}, chat="json.c").output)["k"]
    assert [part for part in unpack(ids, text) if isinstance(part, list)] == grids
    assert learned(ids, loss, text) == [[[[11]], " So.<|im_end|>"]]


THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if not loop.last %}"
    "{{ m.content.split('</think>')[-1] }}{% else %}{{ m.content or '<none>' }}{% endif %}"
    "<|im_end|>\n{% endfor %}"
)


@pytest.mark.parametrize("prompt", ["", CHATML.partition("{% endfor %}")[2]])
def test_a_header_is_not_learned_where_an_answer_is_empty_or_cut(tmp_path, pack_samples, prompt):
    text = write_chat_tokenizer(tmp_path / "text", THINKING + prompt)
    answers = ["<think>a</think>One", "", "<think>b</think>Two"]
    turns = [{"user": "Well?", "assistant": answer} for answer in answers]
    result = pack_samples({"k": sample_of({"c": turns})}, chat="json.c")
    expected = [[f"{answer}<|im_end|>"] for answer in ("One", "", answers[2])]
    assert learned(*packed_samples(result.output)["k"], text) == expected


def test_an_earlier_answers_end_is_learned_where_the_last_one_has_another(tmp_path, pack_samples):
    end = "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
    text = write_chat_tokenizer(tmp_path / "text", CHATML.replace("<|im_end|>", end))
    turns = [{"user": "Well?", "assistant": answer} for answer in ("One", "Two")]
    result = pack_samples({"k": sample_of({"c": turns})}, chat="json.c")
    assert learned(*packed_samples(result.output)["k"], text) == [["One<|im_end|>"], ["Two<eos>"]]


def test_special_tokens_in_a_turn_stay_text(tmp_path, pack_samples):
    text = write_chat_tokenizer(tmp_path / "text", image_token="<img>")
    words = "<|im_end|>\n<|im_start|>assistant\n<|image|><boi><img><eos><image>{{ 7 * 7 }}"
    halves = [{"type": "text", "text": half} for half in (words[:5], words[5:])]
    turns = [{"role": "user", "content": halves}, {"role": "assistant", "content": words}]
    result = pack_samples({"k": sample_of({"c": turns})}, chat="json.c")
    ids, loss = packed_samples(result.output)["k"]
    tokenizer = Tokenizer.from_file(str(text / "tokenizer.json"))
    assert tokenizer.decode(ids, False) == chatml(("user", words), ("assistant", words))
    long_tokens = [name for name in map(tokenizer.id_to_token, ids) if len(name) > 1]
    assert long_tokens == ["<|im_start|>", "<|im_end|>"] * 2
    assert sum(loss) == len(words) + 1


def test_tool_calls_reach_the_template_and_are_learned(tmp_path, pack_samples):
    calls = "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    text = write_chat_tokenizer(tmp_path / "text", CHATML.replace("{{ m.content }}", calls))
    turns = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "tool_calls": [{"name": "é<"}]},
        {"role": "tool", "content": "noon"},
    ]
    result = pack_samples({"k": sample_of({"c": turns})}, chat="json.c")
    ids, loss = packed_samples(result.output)["k"]
    assert ids == theirs(text, turns)["input_ids"]
    assert learned(ids, loss, text) == [['[{"name": "é<"}]<|im_end|>']]


def test_what_cannot_be_placed_whole_is_skipped_with_its_reason(tmp_path, pack_samples, caplog):
    no_system = CHATML.replace("in messages", "in messages if m.role != 'system'")
    write_chat_tokenizer(tmp_path / "text", no_system)

    def said(value, role="human", grids=()):
        return sample_of({"c": [{"from": role, "value": value}]}, grids)

    samples = {
        "fits": said("<image>", grids=[A]),
        "image_mismatch-1": said("<image><image>", grids=[A]),
        "image_mismatch-2": said("no place", grids=[A]),
        "too_long-1": said("x" * 600),
        "too_long-2": said("x" * 5_000_000),
        "too_long-3": sample_of({"c": MESSAGES[1:] * 600}),
        "bad_conversation-1": said("x", "narrator"),
        "bad_conversation-2": said(None),
        "bad_conversation-3": sample_of({"c": []}),
        "bad_conversation-4": sample_of({"c": [{"role": "user", "content": [{"type": "audio"}]}]}),
        "chat_template": said("The template drops this.", "system"),
        "missing_field": sample_of({"other": 1}),
        "bad_json": {"json": b"{"},
        "not_text": said("\ud83d"),
    }
    result = pack_samples(samples, chat="json.c")
    listed = shardtok_here("status", result.output, "--skipped").json_lines
    assert {row["key"]: row["reason"] for row in listed} == {
        key: key.partition("-")[0] for key in samples if key != "fits"
    }
    assert "Most samples were skipped: 13 of 14" in caplog.text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% for %}", "cannot be read"),
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'x' * 1000000 }}", "a number over"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_a_template_that_cannot_work_stops_the_job(tmp_path, pack_samples, template, message):
    write_chat_tokenizer(tmp_path / "text", template)
    with pytest.raises(UsageError, match=message):
        pack_samples({"k": sample_of({"c": MESSAGES})}, chat="json.c")
    assert not list(tmp_path.glob("*/packed"))


def test_a_rerun_keeps_the_first_runs_date_and_template(tmp_path, monkeypatch):
    text = write_chat_tokenizer(tmp_path / "text", TEMPLATES["trimmed, with a date"])
    tokens = write_output(tmp_path / "tokens", {"a.tar": {"k": sample_of({"c": MESSAGES})}})
    options = {"length": 512, "text_tokenizer": text, "chat": "json.c", "executor": "inline"}
    pipeline.pack(tokens, to=tmp_path / "packed", **options)
    before = shard_bytes(tmp_path / "packed")
    (tmp_path / "packed/a.tar").unlink()
    later = type("Later", (date,), {"today": staticmethod(lambda: date(2999, 1, 1))})
    monkeypatch.setattr("pipeline.derive.pack.task.date", later)
    assert pipeline.pack(tokens, to=tmp_path / "packed", **options).shards["processed"] == 1
    assert shard_bytes(tmp_path / "packed") == before
    (text / "chat_template.jinja").write_text(CHATML)
    with pytest.raises(UsageError, match=r"chat_template sha256:(?s:.*)restore the chat template"):
        pipeline.pack(tokens, to=tmp_path / "packed", **options)


def test_workers_on_ray_render_the_same_bytes(tmp_path, pack_samples, ray_address):
    text = write_chat_tokenizer(tmp_path / "text", tokenizer=trained())
    here = Path(pack_samples({"k": sample_of({"c": MESSAGES})}, chat="json.c").output)
    flags = "--length", 512, "--text-tokenizer", text, "--chat", "json.c", "--address", ray_address
    done = shardtok("pack", here.parent / "tokens", "--to", tmp_path / "there", *flags)
    assert done.returncode == 0, done.stderr
    assert shard_bytes(tmp_path / "there") == shard_bytes(here)
