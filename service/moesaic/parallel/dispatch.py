"""Sends tokens to their experts, and brings the results back."""

from typing import NamedTuple, Protocol

from torch import Tensor

from moesaic.core.step import StepShape


class RoutedTokens(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    expert_ids: Tensor  # [tokens, top_k] int32; -1 reaches no expert
    weights: Tensor  # [tokens, top_k] float32


class Dispatcher(Protocol):
    """Any size that ranks must share comes from the `StepShape`, never from a local count."""

    def dispatch(self, tokens: RoutedTokens, shape: StepShape) -> RoutedTokens:
        """Return the tokens that this rank's experts are to compute."""

    def combine(self, results: Tensor, shape: StepShape) -> Tensor:
        """Return, for each token that this rank dispatched, the sum of its experts' results."""


class LocalDispatcher:
    """For a rank that holds all the experts: nothing travels."""

    def dispatch(self, tokens: RoutedTokens, shape: StepShape) -> RoutedTokens:
        return tokens

    def combine(self, results: Tensor, shape: StepShape) -> Tensor:
        return results
