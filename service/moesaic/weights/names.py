"""Where each parameter stands in a checkpoint."""

from collections.abc import Iterator

from torch import Tensor

from moesaic.layers.attention import Attention
from moesaic.layers.feed_forward import GatedMlp, MixtureOfExperts
from moesaic.layers.linear import Linear
from moesaic.models.decoder import Decoder

# One way to store some parameters: for each tensor's name, the part of a parameter that it fills.
Form = dict[str, Tensor]


def parameter_forms(model: Decoder) -> Iterator[list[Form]]:
    """Yield groups of parameters, each with the forms it may be stored in.

    The first form of a group uses the names of transformers' own modules.
    """
    vocab_size = model.config.vocab_size
    embedding = {"model.embed_tokens.weight": model.embedding[:vocab_size]}
    head = {"lm_head.weight": model.head[:vocab_size]}
    yield from [[embedding, head]] if model.config.tied_embeddings else [[embedding], [head]]
    yield [{"model.norm.weight": model.final_norm}]
    for index, block in enumerate(model.each_block()):
        layer = f"model.layers.{index}"
        yield [{f"{layer}.input_layernorm.weight": block.attention_norm}]
        yield [{f"{layer}.post_attention_layernorm.weight": block.feed_forward_norm}]
        yield [_attention(model, block.attention, f"{layer}.self_attn")]
        if isinstance(block.feed_forward, GatedMlp):
            yield [_mlp(block.feed_forward, f"{layer}.mlp")]
        elif model.config.architecture == "GraniteMoeForCausalLM":
            yield from _granite_experts(block.feed_forward, f"{layer}.block_sparse_moe")
        else:
            yield from _qwen_experts(block.feed_forward, f"{layer}.mlp")


def _stacked(linear: Linear, prefix: str, rows: dict[str, int]) -> Form:
    """Split a linear layer into the projections that a checkpoint stores apart."""
    form = {}
    for kind, parameter in linear.named_parameters():
        for name, part in zip(rows, parameter.split(list(rows.values())), strict=True):
            form[f"{prefix}.{name}.{kind}"] = part
    return form


def _attention(model: Decoder, attention: Attention, prefix: str) -> Form:
    config = model.config
    query, key = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    form = _stacked(attention.qkv, prefix, {"q_proj": query, "k_proj": key, "v_proj": key})
    form |= _stacked(attention.out, prefix, {"o_proj": config.hidden_size})
    if (norms := attention.qk_norm) is not None:
        form |= {f"{prefix}.q_norm.weight": norms[0], f"{prefix}.k_norm.weight": norms[1]}
    return form


def _mlp(mlp: GatedMlp, prefix: str) -> Form:
    hidden, inner = mlp.down.weight.shape
    form = _stacked(mlp.gate_up, prefix, {"gate_proj": inner, "up_proj": inner})
    return form | _stacked(mlp.down, prefix, {"down_proj": hidden})


def _fused_experts(moe: MixtureOfExperts, prefix: str) -> Form:
    return {f"{prefix}.experts.gate_up_proj": moe.gate_up, f"{prefix}.experts.down_proj": moe.down}


def _qwen_experts(moe: MixtureOfExperts, prefix: str) -> Iterator[list[Form]]:
    yield [{f"{prefix}.gate.weight": moe.router.gate.weight}]
    gates, ups = moe.gate_up.chunk(2, dim=1)
    one_by_one = {
        f"{prefix}.experts.{expert}.{name}.weight": weight
        for name, stack in (("gate_proj", gates), ("up_proj", ups), ("down_proj", moe.down))
        for expert, weight in enumerate(stack.unbind())
    }
    yield [_fused_experts(moe, prefix), one_by_one]


def _granite_experts(moe: MixtureOfExperts, prefix: str) -> Iterator[list[Form]]:
    gate = moe.router.gate.weight
    yield [{f"{prefix}.router.weight": gate}, {f"{prefix}.router.layer.weight": gate}]
    published: Form = {
        f"{prefix}.input_linear.weight": moe.gate_up,
        f"{prefix}.output_linear.weight": moe.down,
    }
    yield [_fused_experts(moe, prefix), published]
