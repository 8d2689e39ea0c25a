"""Checks a folder of new weights against a model that is already running."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.loader import Match, fill_weights, is_stored_apart, match_weights
from moesaic.checkpoint.names import best_fit, parameter_forms
from moesaic.checkpoint.revision import weights_digest
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Form, Submatrix
from moesaic.core.errors import StartupError
from moesaic.core.quantization import Codebook, FourBitScheme
from moesaic.layers.decoder import Decoder
from moesaic.models.family import tower_roots
from moesaic.models.spec import ModelSpec
from moesaic.quant.act_order import ORDER

# What of a spec decides a model's answers, beside its weights.
_ARITHMETIC = (
    *("vocab_size", "hidden_size", "sublayers", "norm", "streams"),
    *("embedding_scale", "residual_scale", "logit_scale", "logit_cap"),
)


class Update:
    """A folder that fits the model. Its files stay open, so it may be moved or removed."""

    def __init__(self, model: Decoder, folder: Path, digest: str, *, whole: bool) -> None:
        """If it must be `whole`, it may leave out only an MTP head or a vision tower."""
        self._model, self._folder, self._whole = model, folder, whole
        self._checkpoint = Checkpoint(folder)
        if weights_digest(folder) != digest:
            raise StartupError(f"{folder} no longer holds the weights that it was found with.")
        # By their place in `parameter_forms`, each with a tensor's name.
        self.held: dict[int, str] = {}
        self.omitted: dict[int, str] = {}
        _require_formats(self._match())
        if is_stored_apart(model.spec, self._checkpoint):
            raise StartupError(
                "lm_head.weight differs from the embedding, and the running model ties them."
            )

    def load(self) -> None:
        """Fill the parameters in place. It is matched again, since experts may have moved."""
        fill_weights(self._match(), self._checkpoint, self._model.embedding.device)
        self._checkpoint.require_unchanged()

    def _match(self) -> Match:
        names, spec = self._checkpoint.names, self._model.spec
        optional = (*tower_roots(), f"{spec.draft_root}.")
        tensors: Form = {}
        for number, forms in enumerate(parameter_forms(self._model)):
            if not (form := best_fit(forms, names)):
                continue
            first = next(iter(form))
            if (self._whole and not first.startswith(optional)) or not names.isdisjoint(form):
                tensors |= form
                self.held[number] = first
            else:
                self.omitted[number] = first
        return match_weights(self._model, self._checkpoint, tensors)


def require_same_config(folder: Path, published: ModelSpec, overrides: Mapping[str, Any]) -> None:
    """Raise if the folder has a config.json, and that is of another model."""
    if not (folder / "config.json").exists():
        return
    new = read_config(folder, overrides, language_model_only=True)
    if not new.quantization.quantized:  # floats are rounded to any format as they load
        new = replace(new, quantization=published.quantization)
    for name in (*_ARITHMETIC, "quantization"):
        if getattr(new, name) != getattr(published, name):
            raise StartupError(
                f"The config.json in {folder} differs from the running model's in its {name}. "
                "An update changes only weights."
            )


def require_updatable(model: Decoder) -> None:
    if model.spec.pooling and model.spec.pooling.dense:
        raise StartupError("An embedding model with Dense modules cannot be updated.")
    if any(name.rpartition(".")[2].startswith(ORDER) for name, _ in model.named_parameters()):
        raise StartupError("Weights in act-order cannot be updated, as each set has its own order.")


def _require_formats(match: Match) -> None:
    """4-bit codes are copied as they are. The config vouches for those of INT4."""
    for name, stored in match.tensors.items():
        scheme = getattr(match.sources[name], "scheme", None)
        if not isinstance(scheme, FourBitScheme) or scheme.codebook is Codebook.INT4:
            continue
        for _, target in stored.pieces:
            held = target.matrix.format.shares() if isinstance(target, Submatrix) else {}
            if scheme not in held and any(isinstance(each, FourBitScheme) for each in held):
                raise StartupError(f"The tensor {name} is {scheme.name}, unlike the model's.")
