"""Gives a tensor one name, whatever wrapped the model when it was saved, or packed its weights."""

import re

from moesaic.models.deepseek_v4_names import transformers_name

# Versions of transformers nest the text model and the tower in any number of the first three.
# Mamba's checkpoints say `backbone` for `model`. The others come from trainers.
_OUTER = re.compile(
    r"^((model|language_model|text_model|backbone|module|base_model|pretrained_model)\.)*"
)
_ANYWHERE = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PACKED = re.compile(r"\.(qweight|weight_packed)$")
# compressed-tensors names these after the parameter, and a stack of experts is not called `weight`.
_OF_A_STACK = re.compile(r"(?<=_proj)_(?:packed|(scale|zero_point|shape))$")
_CACHE_SCALE = re.compile(r"\b([kv])_proj\.output_scale$")  # in early FP8 checkpoints
_SIGLIP = "vision_tower.vision_model."  # transformers 5 saves it without the second part
_BESIDE_THE_MODEL = ("lm_head.", "mtp.")


def usual_name(stored: str) -> str:
    """Return a tensor's name as in `model.layers.…`, `model.visual.…`, `lm_head.…` or `mtp.…`."""
    name = _OUTER.sub("", _ANYWHERE.sub("", _PACKED.sub(".weight", stored)))
    name = _OF_A_STACK.sub(lambda suffix: f"_weight_{suffix[1]}" if suffix[1] else "", name)
    name = _CACHE_SCALE.sub(r"\1_scale", name)
    if name.startswith("blocks."):  # as transformers saves Kimi-K2.5's layers
        name = name.replace("blocks", "layers", 1)
    name = transformers_name(name.replace(_SIGLIP, "vision_tower."))
    return name if name.startswith(_BESIDE_THE_MODEL) else f"model.{name}"
