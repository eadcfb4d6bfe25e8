"""Checkpoints laid out as Google and Apple publish them, without open_clip's mappings."""

import re

import numpy as np
import torch
from torch.nn import functional

from tests.support.clip import WORDS, shake

# big_vision


def siglip_architecture(**image):
    """open_clip's description of the tiny SigLIP, as bare as that of its ViT-B-16-SigLIP."""
    trunk = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, **image}
    return {
        "embed_dim": 32,
        "init_logit_bias": -10,
        "custom_text": True,
        "vision_cfg": {
            "image_size": trunk["img_size"],
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": trunk,
        },
        "text_cfg": {
            "context_length": 16,
            "vocab_size": len(WORDS) + 3,
            "width": 32,
            "heads": 2,
            "layers": 2,
            "no_causal_mask": True,
            "proj_bias": True,
            "pool_type": "last",
            "hf_tokenizer_name": "given/elsewhere",
        },
    }


def big_vision_arrays(network, *, stacked=False, root=""):
    """The weights of transformers' SiglipModel under Flax's names, in Flax's shapes."""
    vision, text, head = network.vision_model, network.text_model, network.vision_model.head
    heads = network.config.vision_config.num_attention_heads

    def norm(layer):
        return {"scale": layer.weight, "bias": layer.bias}

    def dense(layer):
        return {"kernel": layer.weight.T, "bias": layer.bias}

    def mlp(layer):
        return {"Dense_0": dense(layer.fc1), "Dense_1": dense(layer.fc2)}

    def attention(weights, biases, out):
        tree = {"out": {"kernel": out.weight.T.unflatten(0, (heads, -1)), "bias": out.bias}}
        for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True):
            tree[name] = {
                "kernel": weight.T.unflatten(1, (heads, -1)),
                "bias": bias.view(heads, -1),
            }
        return tree

    def block(layer):
        own = layer.self_attn
        parts = own.q_proj, own.k_proj, own.v_proj
        return {
            "LayerNorm_0": norm(layer.layer_norm1),
            "LayerNorm_1": norm(layer.layer_norm2),
            "MlpBlock_0": mlp(layer.mlp),
            "MultiHeadDotProductAttention_0": attention(
                [part.weight for part in parts], [part.bias for part in parts], own.out_proj
            ),
        }

    def encoder(tower, last_norm):
        blocks = [_flatten(block(layer)) for layer in tower.encoder.layers]
        if stacked:
            tree = {"encoderblock": {key: np.stack([b[key] for b in blocks]) for key in blocks[0]}}
        else:
            tree = {f"encoderblock_{n}": each for n, each in enumerate(blocks)}
        return {**tree, "encoder_norm": norm(last_norm)}

    patches, pool = vision.embeddings.patch_embedding, head.attention
    image_tree = {
        "embedding": {"kernel": patches.weight.permute(2, 3, 1, 0), "bias": patches.bias},
        "pos_embedding": vision.embeddings.position_embedding.weight[None],
        "Transformer": encoder(vision, vision.post_layernorm),
        "MAPHead_0": {
            "probe": head.probe,
            "LayerNorm_0": norm(head.layernorm),
            "MlpBlock_0": mlp(head.mlp),
            "MultiHeadDotProductAttention_0": attention(
                pool.in_proj_weight.chunk(3), pool.in_proj_bias.chunk(3), pool.out_proj
            ),
        },
    }
    text_tree = {
        "Embed_0": {"embedding": text.embeddings.token_embedding.weight},
        "pos_embedding": text.embeddings.position_embedding.weight[None],
        "Encoder_0": encoder(text, text.final_layer_norm),
        "head": dense(text.head),
    }
    tree = {"img": image_tree, "txt": text_tree, "t": network.logit_scale, "b": network.logit_bias}
    return _flatten(tree, root)


def _flatten(tree, prefix=""):
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}/")
        else:
            flat[prefix + name] = value.detach().numpy() if torch.is_tensor(value) else value
    return flat


# Apple

BLOCK_NAMES = [
    (r"\.(norm1|ln_1)\.", ".pre_norm_mha.0."),
    (r"\.attn\.(qkv\.|in_proj_)", ".pre_norm_mha.1.qkv_proj."),
    (r"\.attn\.(out_)?proj\.", ".pre_norm_mha.1.out_proj."),
    (r"\.(norm2|ln_2)\.", ".pre_norm_ffn.0."),
    (r"\.mlp\.(fc1|c_fc)\.", ".pre_norm_ffn.1."),
    (r"\.mlp\.(fc2|c_proj)\.", ".pre_norm_ffn.4."),
]
TEXT_NAMES = [
    *BLOCK_NAMES,
    (r"^transformer\.resblocks", "transformer"),
    (r"^token_embedding", "embedding_layer"),
    (r"^positional_embedding", "positional_embedding.pos_embed.pos_embed"),
    (r"^ln_final", "final_layer_norm"),
    (r"^text_projection", "projection_layer"),
]
B_NAMES = [
    *BLOCK_NAMES,
    (r"^blocks", "transformer"),
    (r"^patch_embed\.backbone\.(\d)\.conv", r"patch_emb.\1.block.conv"),
    (r"^patch_embed\.backbone\.(\d)\.bn", r"patch_emb.\1.block.norm"),
    (r"^pos_embed", "pos_embed.pos_embed.pos_embed"),
    (r"^norm", "post_transformer_norm"),
    (r"^head\.weight", "classifier.proj"),
]
S_NAMES = [
    (r"^stem", "patch_embed"),
    (r"^final_conv", "conv_exp"),
    (r"^head\.fc\.weight", "head.proj"),
    (r"^stages\.3\.pos_emb\.pos_enc", "network.6.pe"),
    (r"^stages\.3\.blocks", "network.7"),
    (r"^stages\.(\d)\.blocks", lambda match: f"network.{2 * int(match[1])}"),
    (r"^stages\.(\d)\.downsample", lambda match: f"network.{2 * int(match[1]) - 1}"),
    (r"conv_kxk", "rbr_conv"),
    (r"conv_scale", "rbr_scale"),
    (r"identity", "rbr_skip"),
    (r"large_conv", "lkb_origin"),
    (r"\.mlp\.", ".convffn."),
    (r"se\.fc1", "se.reduce"),
    (r"se\.fc2", "se.expand"),
    (r"\.gamma$", ""),
]


def mobileclip_architecture(name):
    """open_clip's own description, with fewer blocks and smaller images."""
    import open_clip

    config = open_clip.get_model_config(name)
    config["text_cfg"].update(width=16, heads=2, layers=2)
    if name == "MobileCLIP-B":
        trunk = {"depth": 1, "img_size": 64, "mlp_ratio": 0.25}
    else:
        trunk = {"layers": [1, 2, 1, 1], "embed_dims": [16, 32, 32, 64]}
    config["vision_cfg"].update(image_size=64, timm_model_kwargs=trunk)
    return config


def build(architecture):
    import open_clip

    options = {key: value for key, value in architecture.items() if key != "custom_text"}
    return open_clip.CustomTextCLIP(**options).eval()


def apple_checkpoint(architecture):
    """A seeded network, and its weights under Apple's names and in Apple's shapes."""
    network = shake(build(architecture))
    trunk = network.visual.trunk
    trunk.get_classifier().bias.data.zero_()
    state = {"logit_scale": network.logit_scale.data}
    for prefix, module, names in (
        ("text_encoder.", network.text, TEXT_NAMES),
        ("image_encoder.model.", trunk, B_NAMES if hasattr(trunk, "cls_token") else S_NAMES),
    ):
        for name, tensor in module.state_dict().items():
            for pattern, replacement in names:
                name = re.sub(pattern, replacement, name)
            if name.endswith("pos_embed"):
                tensor = tensor.reshape(1, 1, -1, tensor.shape[-1])
            if name in ("classifier.proj", "head.proj"):
                tensor = tensor.T
            if name not in ("head.bias", "head.fc.bias"):
                state[prefix + name] = tensor.clone()
    return network, state


def apple_b_features(state, pixels, *, padding=1, eps=1e-5):
    """What Apple's MobileCLIP-B of one block computes, straight from its own tensors."""

    def get(name, *parts):
        return [state.get(f"image_encoder.model.{name}.{part}") for part in parts]

    def norm(x, name):
        return functional.layer_norm(x, (768,), *get(name, "weight", "bias"), eps)

    def linear(x, name):
        return functional.linear(x, *get(f"transformer.0.{name}", "weight", "bias"))

    x = pixels
    for n, (stride, pad) in enumerate([(4, padding), (2, 0), (2, 0)]):
        x = functional.conv2d(x, *get(f"patch_emb.{n}.block.conv", "weight", "bias"), stride, pad)
        if n < 2:
            parts = "running_mean", "running_var", "weight", "bias"
            x = functional.gelu(functional.batch_norm(x, *get(f"patch_emb.{n}.block.norm", *parts)))
    x = x.flatten(2).transpose(1, 2) + get("pos_embed.pos_embed", "pos_embed")[0][0]
    x = torch.cat([state["image_encoder.model.cls_token"].expand(len(x), 1, -1), x], dim=1)
    qkv = linear(norm(x, "transformer.0.pre_norm_mha.0"), "pre_norm_mha.1.qkv_proj")
    heads = functional.scaled_dot_product_attention(
        *qkv.unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4)
    )
    x = x + linear(heads.transpose(1, 2).flatten(2), "pre_norm_mha.1.out_proj")
    hidden = linear(norm(x, "transformer.0.pre_norm_ffn.0"), "pre_norm_ffn.1")
    x = x + linear(functional.gelu(hidden), "pre_norm_ffn.4")
    return norm(x, "post_transformer_norm")[:, 0] @ get("classifier", "proj")[0]
