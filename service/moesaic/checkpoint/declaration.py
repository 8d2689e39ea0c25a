"""Declares a rank's model, with each matrix in the format that its pieces call for."""

from collections import defaultdict

from moesaic.checkpoint.names import stored_tensors
from moesaic.checkpoint.rearranged import in_usual_order
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Submatrix, region, spans
from moesaic.layers.decoder import Decoder
from moesaic.layers.linear import Matrix
from moesaic.models.spec import ModelSpec, Part
from moesaic.models.spec.groups import declared_scheme
from moesaic.quant.formats import Piece, dense_format, experts_formats
from moesaic.quant.interface import Region, StoredTensor
from moesaic.quant.stored import open_stored

_EXPERTS = ".experts."


def declare_model(spec: ModelSpec, part: Part, checkpoint: Checkpoint | None = None) -> Decoder:
    """Return a rank's model, not yet allocated, with each matrix in its weight format.

    Only what the names address as a `Submatrix` can be quantised. That leaves out the tower and
    the embedding, as published checkpoints do.
    """
    model = Decoder(spec, part)
    if not spec.quantization.quantized:
        return model
    pieces = _pieces(model, checkpoint)
    for experts in (moe.experts for moe in model.each_moe()):
        gate_up, down = experts.gate_up, experts.down
        formats = experts_formats(pieces.pop(gate_up), pieces.pop(down), down.shape[2])
        for matrix, format in zip((gate_up, down), formats, strict=True):
            matrix.declare(format)
    for matrix, own in pieces.items():
        matrix.declare(dense_format(own, matrix.shape[0]))
    return model


def _pieces(model: Decoder, checkpoint: Checkpoint | None) -> dict[Matrix, list[Piece]]:
    """A checkpoint's own tensors overrule its config, unless it is to be quantised as it loads."""
    how = model.spec.quantization
    tensors = stored_tensors(model, checkpoint.names if checkpoint else None)
    sources: dict[str, StoredTensor] = {}
    if checkpoint is not None:
        files = in_usual_order(checkpoint, tensors)
        sources = {n: open_stored(files[n], n, each.shape, how) for n, each in tensors.items()}
    if how.asked and not any(source.scheme.quantized for source in sources.values()):
        sources = {}
    pieces: dict[Matrix, list[Piece]] = defaultdict(list)
    stacks: dict[str, Matrix] = {}  # one of each layer's two
    for name, stored in tensors.items():
        for index, target in stored.pieces:
            if isinstance(target, Submatrix) and target.matrix.quantizable:
                scheme = sources[name].scheme if sources else declared_scheme(model.spec, name)
                part, row = region(spans(index, stored.shape)), target.spans[-2].start
                pieces[target.matrix].append(Piece(scheme, sources.get(name), part, row))
                if len(target.shape) == 3:
                    stacks[name.partition(_EXPERTS)[0]] = target.matrix
    # Other ranks' experts count too. Experts move, and all ranks send tokens in one form.
    for name, source in sources.items():
        stack = stacks.get(name.partition(_EXPERTS)[0])
        if stack is not None and not tensors[name].pieces and name.endswith(".weight"):
            pieces[stack].append(Piece(source.scheme, source, Region.of((), source.shape), 0))
    return pieces
