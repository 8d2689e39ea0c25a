"""The names, shapes and types that the Flash models are published with, at their real widths.

The files have headers and no data. transformers' own saving would not show a name that it lacks,
such as an MTP head's.
"""

import json
from math import prod

import pytest

from moesaic.checkpoint.config import config_for
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.loader import match_weights
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.settings import Settings
from tests.support.real_shapes import config_folder

HIDDEN, EXPERTS, VOCAB = 4096, 8, 1024
SIZES = {"I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I64": 8}
CUT = {"num_hidden_layers": 4, "n_routed_experts": EXPERTS, "vocab_size": VOCAB}


def under(prefix, tensors):
    return {prefix + name: each for name, each in tensors.items()}


def plain(**shapes):
    return {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


def fp8(scale, scale_type, **shapes):
    blocks = {name: [size // 128 for size in shape] for name, shape in shapes.items()}
    scales = {f"{name}.{scale}": (scale_type, shape) for name, shape in blocks.items()}
    return scales | {f"{name}.weight": ("F8_E4M3", shape) for name, shape in shapes.items()}


def mixer(name, shares, scales, dtype="F32"):
    tensors = {"fn": (dtype, [shares, 4 * HIDDEN]), "base": ("F32", [shares])}
    return under(f"hc_{name}_", tensors | {"scale": ("F32", [scales])})


def v4_compressor(ratio, size):
    width = size * (2 if ratio == 4 else 1)
    tensors = plain(wkv=[width, HIDDEN], wgate=[width, HIDDEN], norm=[size])
    return under("compressor.", tensors | {"ape": ("F32", [ratio, width])})


def v4_layer(ratio, *, by_token):
    def matrices(**shapes):
        return fp8("scale", "F8_E8M0", **shapes)

    attention = matrices(wq_a=[1024, HIDDEN], wq_b=[32768, 1024], wkv=[512, HIDDEN])
    attention |= matrices(wo_a=[8192, 4096], wo_b=[HIDDEN, 8192])
    attention |= plain(q_norm=[1024], kv_norm=[512]) | {"attn_sink": ("F32", [64])}
    attention |= v4_compressor(ratio, 512) if ratio else {}
    if ratio == 4:
        indexer = matrices(wq_b=[8192, 1024]) | plain(weights_proj=[64, HIDDEN])
        attention |= under("indexer.", indexer | v4_compressor(4, 128))
    shapes = {"w1": [2048, HIDDEN], "w2": [HIDDEN, 2048], "w3": [2048, HIDDEN]}
    ffn = plain(gate=[EXPERTS, HIDDEN]) | under("shared_experts.", matrices(**shapes))
    ffn |= {"gate.tid2eid": ("I64", [VOCAB, 6])} if by_token else {"gate.bias": ("F32", [EXPERTS])}
    for expert in range(EXPERTS):
        for name, (rows, columns) in shapes.items():
            ffn[f"experts.{expert}.{name}.weight"] = "I8", [rows, columns // 2]
            ffn[f"experts.{expert}.{name}.scale"] = "F8_E8M0", [rows, columns // 32]
    rest = plain(attn_norm=[HIDDEN], ffn_norm=[HIDDEN]) | mixer("attn", 24, 3) | mixer("ffn", 24, 3)
    return under("attn.", attention) | under("ffn.", ffn) | rest


def deepseek_v4():
    ending = plain(norm=[HIDDEN], head=[VOCAB, HIDDEN]) | mixer("head", 4, 1)
    tensors = plain(embed=[VOCAB, HIDDEN]) | ending
    for n, ratio in enumerate([0, 0, 4, 128]):
        tensors |= under(f"layers.{n}.", v4_layer(ratio, by_token=n < 3))
    head = v4_layer(0, by_token=False) | ending | plain(enorm=[HIDDEN], hnorm=[HIDDEN])
    head |= fp8("scale", "F8_E8M0", e_proj=[HIDDEN, HIDDEN], h_proj=[HIDDEN, HIDDEN])
    head |= under("emb.", plain(tok_emb=[VOCAB, HIDDEN]))
    return CUT | {"compress_ratios": [0, 0, 4, 128, 0]}, tensors | under("mtp.0.", head)


def glm_matrices(**shapes):
    return fp8("weight_scale_inv", "F32", **shapes)


def glm_mlp(width):
    up = [width, HIDDEN]
    return glm_matrices(gate_proj=up, up_proj=up, down_proj=[HIDDEN, width])


def glm_first_layers():
    kda = plain(b_proj=[64, HIDDEN], o_norm=[128], o_proj=[HIDDEN, 8192])
    kda |= {"A_log": ("F32", [64]), "dt_bias": ("F32", [8192])}
    for name in "qkv":
        kda |= under(name, plain(_proj=[8192, HIDDEN], _conv1d=[8192, 1, 4]))
    for name in "fg":
        kda |= under(name, plain(_a_proj=[128, HIDDEN], _b_proj=[8192, 128]))
    return under("self_attn.", kda) | under("mlp.", glm_mlp(12288))


def glm_sparse_layer():
    indexer = plain(wq_b=[4096, 1536], wk=[128, HIDDEN], weights_proj=[32, HIDDEN], k_norm=[128])
    indexer["k_norm.bias"] = "BF16", [128]
    pooling = {"ape": ("BF16", [4, 128]), "gate": ("BF16", [128, HIDDEN])}
    attention = under("indexer.", indexer | under("index_kpool_compress_", pooling))
    attention |= plain(q_a_layernorm=[1536], kv_a_layernorm=[512], kv_b_proj=[32768, 512])
    attention |= glm_matrices(q_a_proj=[1536, HIDDEN], q_b_proj=[16384, 1536])
    attention |= glm_matrices(kv_a_proj_with_mqa=[512, HIDDEN], o_proj=[HIDDEN, 16384])
    moe = plain(gate=[EXPERTS, HIDDEN]) | {"gate.e_score_correction_bias": ("F32", [EXPERTS])}
    for name in ("shared_experts", *(f"experts.{n}" for n in range(EXPERTS))):
        moe |= under(f"{name}.", glm_mlp(2048))
    return under("self_attn.", attention) | under("mlp.", moe)


def glm_flash():
    norms = plain(input_layernorm=[HIDDEN], post_attention_layernorm=[HIDDEN])
    mixers = mixer("attn", 24, 3, "BF16") | mixer("ffn", 24, 3, "BF16")
    head = plain(enorm=[HIDDEN], hnorm=[HIDDEN], eh_proj=[HIDDEN, 2 * HIDDEN])
    head |= under("shared_head.", plain(norm=[HIDDEN]))
    text = plain(embed_tokens=[VOCAB, HIDDEN], norm=[HIDDEN])
    for n in range(5):
        layer = glm_first_layers() if n < 3 else glm_sparse_layer()
        text |= under(f"layers.{n}.", layer | norms | (mixers if n < 4 else head))
    rest = plain(lm_head=[VOCAB, HIDDEN]) | under("model.visual.", plain(post_layernorm=[1024]))
    by_layer = dict.fromkeys(("layer_types", "indexer_types", "mlp_layer_types"), ())
    return CUT | by_layer, under("model.language_model.", text) | rest


def save_headers(folder, tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + SIZES[dtype] * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


@pytest.mark.parametrize(
    ("name", "published", "copies"),
    [
        ("deepseek-v4-flash", deepseek_v4, {"mtp.0.emb.tok_emb.weight", "mtp.0.head.weight"}),
        ("glm-5.3-flash", glm_flash, set()),
    ],
)
def test_every_tensor_is_read_but_the_mtp_heads_copies(tmp_path, name, published, copies):
    keys, tensors = published()
    save_headers(tmp_path, tensors)
    settings = Settings(model=name, hf_overrides=keys, speculative_method="mtp")
    spec, checkpoint = config_for(settings, config_folder(name)), Checkpoint(tmp_path)
    model = declare_model(spec, spec.part(), checkpoint)
    assert model.draft_head is not None
    assert set(match_weights(model, checkpoint).unread) == copies
