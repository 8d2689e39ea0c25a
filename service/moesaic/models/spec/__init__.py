"""A model as data. Layers are built from it, and memory plans and floors are computed from it."""

from moesaic.models.spec.activation import GEGLU, RELU2, SWIGLU, Activation
from moesaic.models.spec.attention import AttentionSpec, CacheScales, QkNorm
from moesaic.models.spec.compressed import CompressedSpec
from moesaic.models.spec.drafter import BlockSpec, DrafterSpec, EagleSpec, MarkovSpec
from moesaic.models.spec.feed_forward import MlpSpec, MoeNames, MoeSpec, RoutingSpec
from moesaic.models.spec.latent import IndexerSpec, LatentSpec
from moesaic.models.spec.layer_input import LayerInputSpec
from moesaic.models.spec.model import (
    Beside,
    DraftSpec,
    ModelSpec,
    NormSpec,
    Op,
    Sublayer,
    TowerNames,
    first_after_caches,
    pre_norm_layer,
    with_mixers,
)
from moesaic.models.spec.op import Cost, PageSpec, StateSpec, Usage
from moesaic.models.spec.part import Part
from moesaic.models.spec.recurrent import DeltaNetSpec, KdaSpec, Mamba2Spec, RecurrentSpec
from moesaic.models.spec.rope import MropeSections, RopeSpec
from moesaic.models.spec.streams import SHARES, STREAMS, StreamsSpec

__all__ = [
    "GEGLU",
    "RELU2",
    "SHARES",
    "STREAMS",
    "SWIGLU",
    "Activation",
    "AttentionSpec",
    "Beside",
    "BlockSpec",
    "CacheScales",
    "CompressedSpec",
    "Cost",
    "DeltaNetSpec",
    "DraftSpec",
    "DrafterSpec",
    "EagleSpec",
    "IndexerSpec",
    "KdaSpec",
    "LatentSpec",
    "LayerInputSpec",
    "Mamba2Spec",
    "MarkovSpec",
    "MlpSpec",
    "ModelSpec",
    "MoeNames",
    "MoeSpec",
    "MropeSections",
    "NormSpec",
    "Op",
    "PageSpec",
    "Part",
    "QkNorm",
    "RecurrentSpec",
    "RopeSpec",
    "RoutingSpec",
    "StateSpec",
    "StreamsSpec",
    "Sublayer",
    "TowerNames",
    "Usage",
    "first_after_caches",
    "pre_norm_layer",
    "with_mixers",
]
