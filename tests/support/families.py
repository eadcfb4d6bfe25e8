"""Tiny checkpoints of every family, saved by their libraries, and the libraries' own results."""

import importlib
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pipeline.model.families import locate_encoder
from pipeline.model.spec import LoadOptions
from pipeline.resources import Resources

DISCRETE = ["glm-image", "emu3.5", "emu3", "chameleon", "janus", "vqmodel"]
VAES = ["AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLQwenImage", "AutoencoderDC"]
NAMES = DISCRETE + VAES
CODES = 256
TEXT = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TRUNK = {"base_channels": 32, "channel_multiplier": [1, 1, 1, 2], "num_res_blocks": 1}
BLOCKS = {
    "block_out_channels": [16, 16, 16, 32],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


def library_of(name):
    return "diffusers" if name in ("vqmodel", *VAES) else "transformers"


@dataclass
class Reference:
    name: str
    folder: Path
    """What `--model` is given."""
    model: Any
    """The library's tokenizer or VAE."""

    def normalised(self, images):
        values = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
        values = values.to(self.model.device).float()
        if self.name == "chameleon":
            return values * 0.0078 - 1
        return values * (1 / 255) if self.name == "vqmodel" else (values * (1 / 255) - 0.5) / 0.5

    @torch.no_grad()
    def encode_batch(self, images):
        """The library's own call, on uint8 images of one shape."""
        model, x = self.model, self.normalised(images)
        count, _, height, width = x.shape
        match self.name:
            case "glm-image":
                patches = x.unfold(2, 16, 16).unfold(3, 16, 16).permute(0, 2, 3, 1, 4, 5)
                grids = torch.tensor([[1, height // 16, width // 16]] * count, device=x.device)
                features = model.visual(patches.reshape(-1, 768), grids).last_hidden_state
                features = features.view(count, height // 16, width // 16, -1).permute(0, 3, 1, 2)
                ids = model.vqmodel.encode(features).image_tokens
            case "emu3":
                ids = torch.stack(model.encode(x, [(height, width)] * count).image_tokens)
            case "emu3.5" | "chameleon" | "janus":
                ids = model.encode(x).image_tokens
            case "vqmodel":
                ids = model.quantize(model.encode(x).latents)[2][2]
            case "AutoencoderDC":
                mean = model.encode(x).latent
                return torch.stack([mean, torch.zeros_like(mean)], 1).cpu().numpy()
            case _:
                has_time = self.name == "AutoencoderKLQwenImage"
                posterior = model.encode(x[:, :, None] if has_time else x).latent_dist
                both = torch.stack([posterior.mean, posterior.std], 1)
                return (both[:, :, :, 0] if has_time else both).cpu().numpy()
        patch = round((count * height * width / ids.numel()) ** 0.5)
        return ids.view(count, height // patch, width // patch).cpu().numpy()

    def encode(self, image):
        return self.encode_batch([image])[0]


def encode_with(model, images, device="cpu", **options):
    spec = locate_encoder(str(model))
    with spec.load(Resources(device=device), LoadOptions(**options)) as encoder:
        return encoder.encode_pixels(images)


@contextmanager
def edited_weights(folder):
    (path,) = folder.glob("*.safetensors")
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    yield tensors
    save_file(tensors, path)


def overflowing_vae(model, folder):
    """Copies a VAE so that white passes fp16's 65,504. Gives a grey image and a white one."""
    with edited_weights(shutil.copytree(model / "vae", folder)) as tensors:
        tensors["encoder.conv_in.weight"][0] = 3000
    return [np.full((32, 32, 3), level, np.uint8) for level in (128, 255)]


def generate(name, folder, **sizes):
    """`sizes` replace settings of the tokenizer's configuration."""
    library, folder = importlib.import_module(library_of(name)), Path(folder)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        if library_of(name) == "diffusers":
            whole = model = _from_diffusers(library, name, sizes).eval()
        else:
            whole, model = _from_transformers(library, name, sizes)
        reference = Reference(name, folder, model.eval())
        if name in DISCRETE:
            _spread_codebook(reference)
    if library_of(name) == "diffusers":
        whole.save_pretrained(folder / ("vqvae" if name == "vqmodel" else "vae"))
    elif name == "glm-image":
        whole.save_pretrained(folder / "vision_language_encoder")
        library.GlmImageImageProcessorPil(
            patch_size=16,
            merge_size=1,
            temporal_patch_size=1,
            min_pixels=128**2,
            max_pixels=256**2,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        ).save_pretrained(folder / "processor")
    else:
        whole.save_pretrained(folder, max_shard_size="1MB")
    return reference


def _from_transformers(library, name, sizes):
    """The whole language model, and its part that gives ids."""
    vq = {"embed_dim": 8, "latent_channels": 32, "num_embeddings": CODES}
    match name:
        case "glm-image":
            vision = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 64}
            vision |= {"image_size": 128, "initializer_range": 0.2} | sizes
            rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
            config = library.GlmImageConfig(
                text_config=TEXT | {"vision_vocab_size": 64, "rope_parameters": rope},
                vision_config=vision,
                vq_config=vq | {"latent_channels": vision["hidden_size"]},
            )
            whole = library.GlmImageForConditionalGeneration(config).eval()
            return whole, whole.model
        case "emu3.5":
            vision = TRUNK | {"embed_dim": 8, "latent_channels": 8, "codebook_size": CODES}
            vision |= {"attn_resolutions": [32]} | sizes
            audio = {"codebook_size": 4, "num_filters": 2, "hidden_size": 8, "codebook_dim": 8}
            config = library.Apertus1p5Config(
                text_config=TEXT | {"vocab_size": 68 + vision["codebook_size"]},
                vision_config=vision,
                audio_config={"model_type": "wavtokenizer_encoder", **audio},
                image_token_id=4,
                audio_token_id=5,
                image_token_offset=64,
                audio_token_offset=64 + vision["codebook_size"],
            )
            whole = library.Apertus1p5ForConditionalGeneration(config)
            return whole, whole.model.vision_tokenizer
        case "emu3":
            config = library.Emu3Config(
                text_config=TEXT,
                vq_config=TRUNK | {"codebook_size": CODES, "hidden_size": 64} | sizes,
                vocabulary_map={"<image>": 3, "<|extra_200|>": 4, "<|visual token 000000|>": 5},
            )
            whole = library.Emu3ForConditionalGeneration(config)
        case "chameleon":
            config = library.ChameleonConfig(
                **TEXT, vq_config=TRUNK | vq | sizes, vocabulary_map={"<image>": 3, "IMGIMGAZ": 4}
            )
            whole = library.ChameleonForConditionalGeneration(config)
        case "janus":
            small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            head = {"projection_dim": 16, "image_token_embed_dim": 16}
            config = library.JanusConfig(
                text_config=TEXT | {"model_type": "llama"},
                vision_config=small | {"projection_dim": 16, "image_size": 64},
                vq_config=TRUNK | vq | head | sizes,
            )
            whole = library.JanusForConditionalGeneration(config)
    return whole, whole.model.vqmodel


def _from_diffusers(library, name, sizes):
    match name:
        case "vqmodel":
            return library.VQModel(**BLOCKS | {"latent_channels": 8} | sizes)
        case "AutoencoderKL":
            return library.AutoencoderKL(
                **BLOCKS | {"scaling_factor": 0.36, "shift_factor": 0.11} | sizes
            )
        case "AutoencoderKLFlux2":
            model = library.AutoencoderKLFlux2(**BLOCKS | {"latent_channels": 4} | sizes)
            model.bn.running_mean.normal_()
            model.bn.running_var.uniform_(0.5, 2)
            return model
        case "AutoencoderKLQwenImage":
            return library.AutoencoderKLQwenImage(**{"base_dim": 8, "num_res_blocks": 1} | sizes)
    halves = {
        "block_types": ["ResBlock", "ResBlock", "ResBlock", "EfficientViTBlock"],
        "block_out_channels": [16, 16, 32, 32],
        "layers_per_block": [1, 1, 1, 1],
        "qkv_multiscales": [[], [], [], [5]],
    }
    both = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in halves.items()}
    own = {"latent_channels": 4, "attention_head_dim": 8, "scaling_factor": 0.41}
    return library.AutoencoderDC(**both | own | {"downsample_block_type": "Conv"} | sizes)


def _spread_codebook(reference):
    """Puts the codes where the features are. A new codebook would give every token one id."""
    model = reference.model.vqmodel if reference.name == "glm-image" else reference.model
    seen = []
    hook = model.quantize.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    reference.encode(np.random.default_rng(1).integers(0, 256, (96, 96, 3), np.uint8))
    hook.remove()
    features, codebook = seen[0].movedim(-3, -1).flatten(0, -2), model.quantize.embedding.weight
    bias = (model.quant_conv.conv if reference.name == "emu3" else model.quant_conv).bias
    bias -= features.mean(0)
    codebook.normal_().mul_(features.std(0))
    if reference.name == "janus":  # Only with such a codebook is the library's result DeepSeek's.
        codebook /= codebook.norm(dim=1, keepdim=True)
