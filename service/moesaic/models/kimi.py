"""Kimi-K2.5 and later: DeepSeek-V3's text model, beside a vision tower that is left out."""

from moesaic.models.deepseek import V3Keys, deepseek_v3
from moesaic.models.family import family


class _Keys(V3Keys):
    # Only images and training need these.
    ignore_index: int = 0
    projection_hidden_size: int = 0
    projection_layer_norm_eps: float = 0
    use_unified_vision_chunk: bool = False
    video_placeholder: str = ""


# The published name, and that under which transformers saves it.
family("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration", keys=_Keys)(
    deepseek_v3
)
