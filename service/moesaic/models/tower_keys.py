"""The keys that all vision towers share, in config.json and in the image processor's file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.vision_config import Sizing, VisionConfig
from moesaic.models.keys import refusal
from moesaic.models.spec import TowerNames

Rgb = tuple[float, float, float]
_HALVES = (0.5, 0.5, 0.5)
_UNCHANGED = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)  # a mean and a deviation


class TowerKeys(BaseModel):
    """The keys under `vision_config`. transformers saves none that equals the family's default."""

    depth: PositiveInt = Field(validation_alias=any_spelling("depth"))
    num_heads: PositiveInt = Field(default=16, validation_alias=any_spelling("num_heads"))
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    patch_size: PositiveInt
    layer_norm_eps: PositiveFloat = 1e-6


class ImageKeys(BaseModel):
    """The keys for images at the top of config.json."""

    vision_config: TowerKeys
    image_token_id: int = Field(ge=0)


class _Size(BaseModel):
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    shortest_edge: PositiveInt | None = Field(
        default=None, validation_alias=AliasChoices("shortest_edge", "min_pixels")
    )
    longest_edge: PositiveInt | None = Field(
        default=None, validation_alias=AliasChoices("longest_edge", "max_pixels")
    )


class ProcessorKeys(BaseModel):
    """The image processor's keys. What its file leaves out is as the family publishes it."""

    model_config = ConfigDict(allow_inf_nan=False)

    size: _Size = _Size()
    max_image_size: _Size = _Size()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    resample: int | None = Field(default=None, ge=0, le=5)
    image_mean: Rgb | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    rescale_factor: PositiveFloat = 1 / 255
    do_image_splitting: bool = True
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: bool | None = None
    do_pan_and_scan: Literal[False] = False
    max_soft_tokens: PositiveInt = 280

    def mean_and_std(self, *, by_default: bool = True) -> tuple[Rgb, Rgb]:
        """Return what it normalises by. `by_default` says whether it does if its file is silent."""
        usual = (_HALVES, _HALVES) if by_default else _UNCHANGED
        if not (by_default if self.do_normalize is None else self.do_normalize):
            return _UNCHANGED
        return self.image_mean or usual[0], self.image_std or usual[1]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tower:
    """A family's vision tower."""

    keys: type[ImageKeys]
    config: Callable[[Any, ProcessorKeys], VisionConfig]  # takes the `keys`
    names: TowerNames


def plain_tower(
    keys: ImageKeys,
    processor: ProcessorKeys,
    *,
    merge: int,
    sizing: Sizing,
    resample: int,
    mean_and_std: tuple[Rgb, Rgb] | None = None,
) -> VisionConfig:
    """Return a tower with layer norms and GELU. The processor's own `resample` comes first."""
    tower = keys.vision_config
    if tower.hidden_size % tower.num_heads:
        raise refusal("vision_config.num_heads does not fit its hidden_size")

    def unscaled(values: Rgb) -> Rgb:
        red, green, blue = (value / processor.rescale_factor for value in values)
        return red, green, blue

    mean, std = mean_and_std or processor.mean_and_std()
    return VisionConfig(
        image_token_id=keys.image_token_id,
        patch_size=tower.patch_size,
        merge=merge,
        sizing=sizing,
        resample=resample if processor.resample is None else processor.resample,
        mean=unscaled(mean),
        std=unscaled(std),
        depth=tower.depth,
        width=tower.hidden_size,
        heads=tower.num_heads,
        intermediate_size=tower.intermediate_size,
        norm_eps=tower.layer_norm_eps,
    )


def siglip_names(root: str) -> TowerNames:
    """Return the names of a SigLIP tower. Its family adds those of the projector."""
    return TowerNames(
        roots=(f"{root}.",),
        patches=f"{root}.embeddings.patch_embedding",
        patches_have_frames=False,
        positions=f"{root}.embeddings.position_embedding",
        final_norm=f"{root}.post_layernorm",
        projector=(),
        layers=f"{root}.encoder.layers",
        attention_norm="layer_norm1",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.out_proj",
        mlp_norm="layer_norm2",
        mlp=("mlp.fc1", "mlp.fc2"),
    )
