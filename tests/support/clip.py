"""Tiny CLIP-family models with seeded weights, saved by their own libraries."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.corpus import image_bytes

WORDS = [
    "a",
    "photo",
    "of",
    "cat",
    "dog",
    "rocket",
    "red",
    "blue",
    "small",
    "caption",
    "on",
    "the",
    "table",
]
TEXTS = ["a cat", "a photo of a red rocket on the table", "small blue dog"]
# scikit-image's photographs, with model-labelled captions.
PHOTOGRAPHS = {
    "astronaut.png": "an astronaut",
    "chelsea.png": "a cat",
    "coffee.png": "a cup of coffee",
    "rocket.jpg": "a rocket",
    "camera.png": "a man with a camera",
    "motorcycle_left.png": "a motorcycle",
}


def photograph(name):
    import skimage.data

    return Path(skimage.data.__file__).parent / name


def pictures():
    """Wide, tall and small, with odd margins so that the rounding of a crop shows."""
    sizes = [(110, 50), (47, 89), (20, 27)]
    return [Image.open(io.BytesIO(image_bytes(n, size, "PNG"))) for n, size in enumerate(sizes)]


def unit(tensor):
    rows = tensor.detach().numpy()
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def shake(network, seed=0):
    """Fresh networks have zero biases and equal norms, which would hide a swapped tensor."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, tensor in network.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if "logit" in name:
            tensor.fill_(-1.5 if "bias" in name else 2.0)
        elif name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.copy_(1 + 0.2 * noise.abs())
        else:
            tensor.copy_(noise * (tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1))
    return network.eval()


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    ids = {word: n for n, word in enumerate(["<pad>", "<unk>", *WORDS, "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", ids["</s>"])]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
    )


def save_transformers(folder, family, seed=0):
    import transformers

    tokenizer = word_tokenizer()
    shape = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    shape["num_hidden_layers"] = 2
    ids = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    towers = {
        "text_config": {
            **shape,
            **ids,
            "vocab_size": len(tokenizer),
            "max_position_embeddings": 16,
        },
        "vision_config": {**shape, "image_size": 32, "patch_size": 8},
    }
    if family == "clip":
        network = transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=24))
        processor = transformers.CLIPImageProcessor(size=36, crop_size=32)
    else:
        network = transformers.SiglipModel(transformers.SiglipConfig(**towers))
        processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in shake(network, seed), processor, tokenizer:
        part.save_pretrained(folder)
    return folder


def open_clip_architecture():
    return {
        "embed_dim": 24,
        "vision_cfg": {
            "image_size": 32,
            "patch_size": 8,
            "layers": 2,
            "width": 32,
            "head_width": 16,
        },
        "text_cfg": {"context_length": 16, "width": 16, "heads": 2, "layers": 2},
    }


def save_open_clip(folder, **preprocess):
    import open_clip
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    network = shake(open_clip.CLIP(**open_clip_architecture()))
    save_file(network.state_dict(), folder / "open_clip_model.safetensors")
    config = {"model_cfg": open_clip_architecture(), "preprocess_cfg": preprocess}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return folder


def by_transformers(model, images, texts):
    """transformers' own forward pass, from its own preprocessing."""
    import torch
    import transformers

    network = transformers.AutoModel.from_pretrained(model)
    inputs = transformers.AutoTokenizer.from_pretrained(model)(
        texts,
        padding=True if network.config.model_type == "clip" else "max_length",
        max_length=network.config.text_config.max_position_embeddings,
        truncation=True,
        return_tensors="pt",
    )
    mask = inputs["attention_mask"] if network.config.model_type == "clip" else None
    pixels = transformers.AutoImageProcessor.from_pretrained(model)(images, return_tensors="pt")
    with torch.no_grad():
        return network(input_ids=inputs["input_ids"], attention_mask=mask, **pixels)


def by_open_clip(folder, images, texts):
    """Plain open_clip's embeddings of images and of texts."""
    import open_clip
    import torch

    network, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    ids = open_clip.get_tokenizer(f"local-dir:{folder}")(texts)
    pixels = torch.stack([transform(image) for image in images])
    return unit(network.eval().encode_image(pixels)), unit(network.encode_text(ids))


def filtered_samples(output):
    """The score of each key that `status --filtered` lists."""
    from tests.support.commands import shardtok_here

    rows = shardtok_here("status", output, "--filtered").json_lines
    assert {row["reason"] for row in rows} == {"clip_score"}
    return {row["key"]: row["score"] for row in rows}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
