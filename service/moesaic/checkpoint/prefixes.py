"""Gives a tensor one name, whatever wrapped the model when it was saved, or packed its weights."""

import re

# Versions of transformers nest the text model and the tower in any number of the first three.
# Mamba's checkpoints say `backbone` for `model`. The others come from trainers.
_OUTER = re.compile(
    r"^((model|language_model|text_model|backbone|module|base_model|pretrained_model)\.)*"
)
_ANYWHERE = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PACKED = re.compile(r"\.(qweight|weight_packed)$")
_SIGLIP = "vision_tower.vision_model."  # transformers 5 saves it without the second part
_BESIDE_THE_MODEL = ("lm_head.", "mtp.")


def usual_name(stored: str) -> str:
    """Return a tensor's name as in `model.layers.…`, `model.visual.…`, `lm_head.…` or `mtp.…`."""
    name = _OUTER.sub("", _ANYWHERE.sub("", _PACKED.sub(".weight", stored)))
    if name.startswith("blocks."):  # as transformers saves Kimi-K2.5's layers
        name = name.replace("blocks", "layers", 1)
    name = name.replace(_SIGLIP, "vision_tower.")
    return name if name.startswith(_BESIDE_THE_MODEL) else f"model.{name}"
