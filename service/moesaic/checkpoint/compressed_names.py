"""The form in which checkpoints store compressed attention."""

from moesaic.checkpoint.stored import Cut, Form, Stored, Submatrix, Target, columns, rows, whole
from moesaic.layers.compressed import CompressedAttention
from moesaic.layers.linear import Matrix
from moesaic.models.spec import CompressedSpec, Part


def compressed_form(
    part: Part, spec: CompressedSpec, attention: CompressedAttention, prefix: str
) -> Form:
    heads, groups = part.heads(spec.heads), part.key_heads(spec.groups)
    by_group = Cut.of(spec.groups, groups, spec.group_rank)
    # With more ranks than groups, each has some of a group's columns.
    members = spec.heads // spec.groups
    first, width = heads.start % members * spec.head_dim, attention.group_down.shape[2]
    piece = (by_group.part, slice(first, first + width))
    group_down = attention.group_down.flatten(0, 1)
    queries, index_queries = _split(attention.query_up, len(heads) * spec.head_dim)
    form = {
        "q_b_proj.weight": rows(queries, Cut.of(spec.heads, heads, spec.head_dim)),
        "sinks": rows(attention.sinks, Cut.of(spec.heads, heads)),
        "o_a_proj.weight": Stored((by_group.total, members * spec.head_dim), [(piece, group_down)]),
        "o_b_proj.weight": columns(Submatrix.of(attention.out), by_group),
    }
    query_down, key = _split(attention.down, spec.query_rank)
    uncut: dict[str, Target] = {
        "q_a_proj.weight": query_down,
        "q_a_norm.weight": attention.query_norm,
        "kv_proj.weight": key,
        "kv_norm.weight": attention.key_norm,
    }
    if attention.pool is not None:
        sources, head_weights = _split(attention.pool, spec.sources_size)
        names = "compressor", "compressor.indexer"
        for name, each in zip(names, attention.compressors, strict=False):
            values, gates = sources[each.first :].split([each.width] * 2)
            uncut |= {f"{name}.kv_proj.weight": values, f"{name}.gate_proj.weight": gates}
            uncut |= {f"{name}.position_bias": each.bias, f"{name}.kv_norm.weight": each.norm}
        if spec.indexer:
            uncut["compressor.indexer.q_b_proj.weight"] = index_queries
            uncut["compressor.indexer.scorer.weights_proj.weight"] = head_weights
    form |= {name: whole(target) for name, target in uncut.items()}
    return {f"{prefix}.{name}": stored for name, stored in form.items()}


def _split(matrix: Matrix, first: int) -> list[Submatrix]:
    return Submatrix.of(matrix).split([first, matrix.shape[0] - first])
