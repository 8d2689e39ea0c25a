"""Feed-forward operations: an MLP, and a mixture of experts (MoE)."""

from dataclasses import dataclass, replace
from typing import Self

from moesaic.models.spec.activation import SWIGLU, Activation
from moesaic.models.spec.op import Cost, OpSpec, Usage
from moesaic.models.spec.part import Part


@dataclass(frozen=True, kw_only=True)
class MlpSpec(OpSpec):
    MODULE = "mlp"

    width: int
    activation: Activation = SWIGLU
    gate_up_bias: bool = False
    down_bias: bool = False

    def shard(self, part: Part) -> Self:
        width = len(part.mlp_columns(self.width))
        return replace(self, width=width, down_bias=self.down_bias and part.adds_bias)

    def cost(self, usage: Usage) -> Cost:
        columns = (self.activation.projections + 1) * self.width
        return Cost(weights=usage.hidden * columns, activations=columns)


@dataclass(frozen=True, slots=True, kw_only=True)
class RoutingSpec:
    """How a token chooses its experts, and weighs them."""

    experts: int
    top_k: int
    renormalize: bool  # whether the chosen experts' weights are scaled to sum to 1
    # If so, scores are sigmoids and not a softmax, a learnt bias steers the choice alone, and a
    # group's score is the sum of its best two and not its best.
    corrected: bool = False
    root_softplus: bool = False  # those scores are sqrt(softplus(logit)), in place of sigmoids
    groups: int = 1
    top_groups: int = 1  # that a token may choose from
    scale: float = 1.0  # of the chosen experts' weights
    expert_scales: bool = False  # each expert has a learnt one too
    logit_scale: float = 1.0
    float32_logits: bool = False
    logit_bias: bool = False  # the router's projection has one


@dataclass(frozen=True, slots=True, kw_only=True)
class MoeNames:
    """What a checkpoint calls an MoE's tensors. Of several names, transformers' own comes first."""

    routers: tuple[str, ...] = ("gate",)
    correction_in_router: bool = True  # or its `e_score_correction_bias` stands beside it
    # All experts in two tensors: gate and up, then down. Their biases' names add `_bias`.
    stacked: tuple[tuple[str, str], ...] = (("experts.gate_up_proj", "experts.down_proj"),)
    transposed: bool = False  # those are published as [expert, input, output]
    interleaved: bool = False  # in the first, the gate's outputs and the up's take turns
    # Or each expert's gate (if it has one), up and down, under `experts.NUMBER`.
    single: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    expert_scales: str = "router.per_expert_scale"
    shared: str = "shared_expert"
    shared_gate: str = "shared_expert_gate"
    latent: tuple[str, str] = ("fc1_latent_proj", "fc2_latent_proj")  # into that space, and back


@dataclass(frozen=True, kw_only=True)
class MoeSpec(OpSpec):
    MODULE = "mlp"

    routing: RoutingSpec
    by_token: bool = False  # a table has each token id's experts, and the router only weighs them
    width: int  # of each routed expert
    activation: Activation = SWIGLU
    gate_up_bias: bool = False
    down_bias: bool = False
    shared: MlpSpec | None = None  # an expert that every token runs, added to the others
    shared_gate: bool = False  # its result is scaled by the sigmoid of one more projection
    latent_size: int | None = None  # the routed experts work on tokens projected to this width
    names: MoeNames = MoeNames()

    @property
    def kind(self) -> Self:
        return replace(self, by_token=False)

    def token_size(self, hidden: int) -> int:
        """Return the width of a token that goes to the routed experts, and of their result."""
        return self.latent_size or hidden

    def shard(self, part: Part) -> Self:
        """Return it at a rank's widths. It routes among all experts, and holds `Part.experts`."""
        return replace(
            self,
            width=len(part.expert_columns(self.width)),
            down_bias=self.down_bias and part.adds_expert_bias,
            shared=self.shared and self.shared.shard(part),
        )

    def cost(self, usage: Usage) -> Cost:
        shared = self.shared.cost(usage) if self.shared else Cost()
        token_size = self.token_size(usage.hidden)
        return replace(
            shared,
            weights=shared.weights + 2 * usage.hidden * (self.latent_size or 0),
            exact_weights=usage.hidden * self.routing.experts,
            expert_weights=(self.activation.projections + 1) * token_size * self.width,
            expert_activations=self.routing.top_k * (self.width + token_size),
        )
