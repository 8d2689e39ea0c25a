"""Where each of a rank's parameters stands in a checkpoint.

A family's spec names its sublayers, norms, experts, draft head and tower. The names within each
kind of operation are those that transformers uses for it, and stand here.
"""

from collections.abc import Collection, Iterable, Iterator

from torch import Tensor

from moesaic.checkpoint.compressed_names import compressed_form
from moesaic.checkpoint.expert_names import expert_forms, router_forms
from moesaic.checkpoint.pooling_weights import with_pooling_head
from moesaic.checkpoint.recurrent_names import delta_net_form, kda_forms, mamba_form
from moesaic.checkpoint.stored import (
    Cut,
    Form,
    Piece,
    Stored,
    Submatrix,
    Target,
    columns,
    rows,
    whole,
)
from moesaic.checkpoint.vision_names import vision_form
from moesaic.layers.attention import Attention
from moesaic.layers.compressed import CompressedAttention
from moesaic.layers.decoder import Decoder
from moesaic.layers.delta_net import DeltaNet
from moesaic.layers.draft_head import DraftHead
from moesaic.layers.kda import Kda
from moesaic.layers.latent import Indexer, LatentAttention, PoolingIndexer
from moesaic.layers.layer_input import LayerEmbedding, LayerInput
from moesaic.layers.linear import Linear
from moesaic.layers.mamba import Mamba2
from moesaic.layers.mlp import Mlp
from moesaic.layers.moe import MixtureOfExperts
from moesaic.layers.stack import Stack, SublayerModule
from moesaic.layers.streams import StreamMixer
from moesaic.layers.streams_head import StreamsDraftHead
from moesaic.models.spec import (
    AttentionSpec,
    CompressedSpec,
    DeltaNetSpec,
    KdaSpec,
    LatentSpec,
    LayerInputSpec,
    Mamba2Spec,
    MlpSpec,
    MoeSpec,
)


def stored_tensors(model: Decoder, names: Collection[str] | None = None) -> Form:
    """Take each group in the form that best fits a checkpoint's names, or else in its first."""
    tensors: Form = {}
    for forms in parameter_forms(model):
        tensors |= next(iter(forms)) if names is None else best_fit(forms, names)
    return tensors


def best_fit(forms: Iterable[Form], names: Collection[str]) -> Form:
    """Stop at a form that is all there, since a later one may take long to make."""
    partial = []
    for form in forms:
        if all(name in names for name in form):
            return form
        partial.append(form)
    return max(partial, key=lambda form: sum(name in names for name in form))


def parameter_forms(model: Decoder, root: str = "model") -> Iterator[Iterable[Form]]:
    """Yield groups of parameters, each with the forms it may be stored in.

    The first form of a group uses the names of transformers' own modules.
    """
    embedding = {f"{root}.{model.spec.embedding_name}.weight": _vocabulary(model, model.embedding)}
    table = model.embedding if model.own_head is None else Submatrix.of(model.own_head)
    head = {"lm_head.weight": _vocabulary(model, table)}
    if model.pooling_head is not None:
        yield [with_pooling_head(embedding, model.pooling_head, model.spec)]
    else:
        yield from [[embedding, head]] if model.spec.tied_embeddings else [[embedding], [head]]
    yield [_norms(model, root, {model.spec.final_norm_name: model.stack.final_norm})]
    yield [_head_mixer(model, model.stack, root)]
    if model.layer_embedding is not None:
        yield [_layer_embedding(model, model.layer_embedding, root)]
    for sublayer in model.stack:
        yield from _sublayer(model, sublayer, f"{root}.layers.{sublayer.spec.layer}")
    if model.draft_head is not None:
        yield from _draft_head(model, model.draft_head)
    if model.vision is not None:
        assert model.spec.tower_names is not None
        yield [vision_form(model.vision, model.spec.tower_names)]


def _layer_embedding(model: Decoder, embedding: LayerEmbedding, root: str) -> Form:
    return _norms(model, root, {"per_layer_projection_norm": embedding.norm}) | {
        f"{root}.embed_tokens_per_layer.weight": whole(embedding.table),
        f"{root}.per_layer_model_projection.weight": whole(Submatrix.of(embedding.projection)),
    }


def _head_mixer(model: Decoder, stack: Stack, root: str) -> Form:
    streams = model.spec.streams
    return _mixer(stack.mixer, f"{root}.{streams.head}.hc_") if streams and stack.mixer else {}


def _mixer(mixer: StreamMixer, prefix: str) -> Form:
    tensors = {"fn": mixer.projection, "base": mixer.bias, "scale": mixer.scales}
    return {prefix + name: whole(tensor) for name, tensor in tensors.items()}


def _draft_head(model: Decoder, head: DraftHead) -> Iterator[Iterable[Form]]:
    spec = head.spec
    gains = {
        spec.embedding_norm: head.input_norms[0],
        spec.hidden_norm: head.input_norms[1],
        spec.final_norm: head.stack.final_norm,
    }
    join = {f"{spec.root}.{spec.join}.weight": whole(Submatrix.of(head.join))}
    if isinstance(head, StreamsDraftHead):
        join[f"{spec.root}.{spec.streams_join}.weight"] = whole(Submatrix.of(head.streams_join))
    yield [_norms(model, spec.root, gains) | join | _head_mixer(model, head.stack, spec.root)]
    for sublayer in head.stack:
        yield from _sublayer(model, sublayer, spec.layer_root)


def _sublayer(model: Decoder, sublayer: SublayerModule, layer: str) -> Iterator[Iterable[Form]]:
    spec = sublayer.spec
    norms = {spec.pre_norm: sublayer.pre_norm, spec.post_norm: sublayer.post_norm}
    tensors = {spec.stream_scale: sublayer.stream_scale}
    if spec.beside:
        norms[spec.beside.joint_norm] = sublayer.joint_norm
        tensors[spec.beside.router_gains] = sublayer.router_norm
    yield [{f"{layer}.{name}": whole(x) for name, x in tensors.items() if x is not None}]
    if sublayer.mixer is not None:
        yield [_mixer(sublayer.mixer, f"{layer}.{spec.mixer}.")]
    for name, gain in norms.items():
        if name is not None and gain is not None:
            yield [_norms(model, layer, {name: gain})]
    prefixes = [f"{layer}.{name}".rstrip(".") for name in spec.names or [spec.op.MODULE]]
    match spec.op, sublayer.op:
        case AttentionSpec() as op, Attention() as attention:
            yield [_attention(model, op, attention, prefix) for prefix in prefixes]
        case LatentSpec() as op, LatentAttention() as latent:
            yield [_latent_attention(model, op, latent, prefix) for prefix in prefixes]
        case CompressedSpec() as op, CompressedAttention() as compressed:
            yield [compressed_form(model.part, op, compressed, prefix) for prefix in prefixes]
        case DeltaNetSpec() as op, DeltaNet() as delta:
            yield [delta_net_form(model.part, op, delta, prefix) for prefix in prefixes]
        case KdaSpec() as op, Kda() as kda:
            yield from kda_forms(model.part, op, kda, prefixes[0])
        case Mamba2Spec() as op, Mamba2() as mamba:
            yield [mamba_form(model.part, op, mamba, prefix) for prefix in prefixes]
        case MlpSpec() as op, Mlp() as mlp:
            yield [_mlp(model, op, mlp, prefix) for prefix in prefixes]
        case MoeSpec() as op, MixtureOfExperts() as moe:
            yield router_forms(op, moe, prefixes)
            if (scales := moe.router.scales) is not None:
                yield [{f"{prefix}.{op.names.expert_scales}": whole(scales)} for prefix in prefixes]
            yield expert_forms(model, op, moe, prefixes)
            yield [_shared_expert(model, op, moe, prefix) for prefix in prefixes]
            yield [_latent_space(op, moe, prefix) for prefix in prefixes]
        case LayerInputSpec(), LayerInput() as own:
            matrices = {"per_layer_input_gate": own.gate, "per_layer_projection": own.down}
            yield [
                {f"{layer}.{name}.weight": whole(Submatrix.of(x)) for name, x in matrices.items()}
            ]
        case _:
            raise NotImplementedError(f"{type(spec.op).__name__} has no tensor names")


def _norms(model: Decoder, prefix: str, gains: dict[str, Tensor]) -> Form:
    return {
        f"{prefix}.{name}.weight": whole(gain)._replace(offset=model.spec.norm.offset)
        for name, gain in gains.items()
    }


def _vocabulary(model: Decoder, table: Target) -> Stored:
    size, own = model.spec.vocab_size, model.vocab
    real = range(own.start, min(own.stop, size))
    stored = rows(table[: len(real)], Cut.of(size, real))
    return stored if real else Stored(stored.shape)


def _split_outputs(linear: Linear, prefix: str, cuts: dict[str, Cut]) -> Form:
    """Return the form of a fused layer, whose projections a checkpoint stores apart."""
    sizes = [part.stop - part.start for _, part in cuts.values()]
    targets: dict[str, Target | None] = {"weight": Submatrix.of(linear), "bias": linear.bias}
    return {
        f"{prefix}.{name}.{kind}": rows(part, cuts[name])
        for kind, target in targets.items()
        if target is not None
        for name, part in zip(cuts, target.split(sizes), strict=True)
    }


def _split_inputs(linear: Linear, name: str, cut: Cut, *, bias: bool) -> Form:
    form = {f"{name}.weight": columns(Submatrix.of(linear), cut)}
    if bias:
        own = linear.bias
        form[f"{name}.bias"] = Stored(linear.shape[:1]) if own is None else whole(own)
    return form


def _attention(model: Decoder, spec: AttentionSpec, attention: Attention, prefix: str) -> Form:
    query = Cut.of(spec.heads, model.part.heads(spec.heads), spec.head_dim)
    key = Cut.of(spec.kv_heads, model.part.key_heads(spec.kv_heads), spec.head_dim)
    cuts = {"q_proj": query}
    if spec.reads_layer is None:
        cuts |= {"k_proj": key} | ({} if spec.keys_as_values else {"v_proj": key})
    form = _split_outputs(attention.qkv, prefix, cuts | ({"gate": query} if spec.gated else {}))
    for kind in ("weight", "bias"):
        if gates := form.pop(f"{prefix}.gate.{kind}", None):
            name = f"{prefix}.q_proj.{kind}"
            form[name] = _interleaved(form[name], gates, spec.head_dim)
    form |= _split_inputs(attention.out, f"{prefix}.o_proj", query, bias=spec.out_bias)
    if attention.sinks is not None:
        heads = Cut.of(spec.heads, model.part.heads(spec.heads))
        form[f"{prefix}.sinks"] = rows(attention.sinks, heads)
    if (norms := attention.head_norms) is not None:
        form |= _norms(model, prefix, dict(zip(("q_norm", "k_norm"), norms, strict=False)))
    if (norms := attention.whole_norms) is not None:
        split, offset = attention.spec.query_size, model.spec.norm.offset
        form[f"{prefix}.q_norm.weight"] = rows(norms[:split], query)._replace(offset=offset)
        form[f"{prefix}.k_norm.weight"] = rows(norms[split:], key)._replace(offset=offset)
    return form


def _interleaved(queries: Stored, gates: Stored, head_dim: int) -> Stored:
    """Join queries and gates as a checkpoint does: each head's query rows, then its gate's."""
    pieces: list[Piece] = []
    for half, [((part,), target)] in enumerate((queries.pieces, gates.pieces)):
        for row in range(0, len(target), head_dim):
            first = 2 * (part.start + row) + half * head_dim
            pieces.append(((slice(first, first + head_dim),), target[row : row + head_dim]))
    return Stored((2 * queries.shape[0], *queries.shape[1:]), pieces)


def _latent_attention(
    model: Decoder, spec: LatentSpec, attention: LatentAttention, prefix: str
) -> Form:
    def by_head(size: int) -> Cut:
        return Cut.of(spec.heads, model.part.heads(spec.heads), size)

    def uncut(size: int) -> Cut:
        return Cut.of(size, range(size))

    query = by_head(spec.head_dim)
    cuts = {"q_a_proj": uncut(spec.query_rank)} if spec.query_rank else {"q_proj": query}
    cuts["kv_a_proj_with_mqa"] = uncut(spec.cached_size)
    form = _split_outputs(attention.down, prefix, cuts)
    if attention.query_norm is not None and attention.query_up is not None:
        form |= _norms(model, prefix, {"q_a_layernorm": attention.query_norm})
        form |= _split_outputs(attention.query_up, prefix, {"q_b_proj": query})
    form |= _norms(model, prefix, {"kv_a_layernorm": attention.latent_norm})
    expansion = attention.expansion
    form[f"{prefix}.kv_b_proj.weight"] = rows(expansion.flatten(0, 1), by_head(expansion.shape[1]))
    form |= _split_inputs(attention.out, f"{prefix}.o_proj", by_head(spec.value_dim), bias=False)
    return form | (_indexer(attention.indexer, prefix) if attention.indexer else {})


def _indexer(indexer: Indexer | PoolingIndexer, prefix: str) -> Form:
    parameters: dict[str, Target] = {
        "wq_b.weight": Submatrix.of(indexer.query),
        "k_norm.weight": indexer.key_gain,
        "k_norm.bias": indexer.key_bias,
    }
    if isinstance(indexer, PoolingIndexer):
        width, projection = len(indexer.key_gain), Submatrix.of(indexer.projection)
        key, head_weights = projection[:width], projection[2 * width :]
        parameters["index_kpool_compress_gate"] = projection[width : 2 * width]
        parameters["index_kpool_compress_ape"] = indexer.gate_bias
    else:
        key, head_weights = Submatrix.of(indexer.key), Submatrix.of(indexer.head_weights)
    parameters |= {"wk.weight": key, "weights_proj.weight": head_weights}
    return {f"{prefix}.indexer.{name}": whole(each) for name, each in parameters.items()}


def _mlp(model: Decoder, spec: MlpSpec, mlp: Mlp, prefix: str) -> Form:
    inner = Cut.of(spec.width, model.part.mlp_columns(spec.width))
    projections = ("gate_proj", "up_proj") if spec.activation.gated else ("up_proj",)
    form = _split_outputs(mlp.gate_up, prefix, dict.fromkeys(projections, inner))
    return form | _split_inputs(mlp.down, f"{prefix}.down_proj", inner, bias=spec.down_bias)


def _latent_space(spec: MoeSpec, moe: MixtureOfExperts, prefix: str) -> Form:
    named = zip(spec.names.latent, (moe.to_latent, moe.from_latent), strict=True)
    return {
        f"{prefix}.{name}.weight": whole(Submatrix.of(linear))
        for name, linear in named
        if linear is not None
    }


def _shared_expert(model: Decoder, spec: MoeSpec, moe: MixtureOfExperts, prefix: str) -> Form:
    if spec.shared is None or moe.shared is None:
        return {}
    form = _mlp(model, spec.shared, moe.shared, f"{prefix}.{spec.names.shared}")
    if moe.shared_gate is not None:
        form[f"{prefix}.{spec.names.shared_gate}.weight"] = whole(Submatrix.of(moe.shared_gate))
    return form
