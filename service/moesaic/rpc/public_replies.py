"""Converts a generation's output to the public API's messages."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from moesaic.core.sequence import FinishReason
from moesaic.router.reply.generation import Generation
from moesaic.router.reply.output import ChoiceOutput, Delta
from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.text.vocabulary import Vocabulary

_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    FinishReason.STOP: pb.FINISH_REASON_STOP,
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.TOOL_CALLS: pb.FINISH_REASON_TOOL_CALLS,
    FinishReason.ABORT: pb.FINISH_REASON_ABORT,
}


class ResponseEncoder:
    def __init__(self, generation: Generation, vocabulary: Vocabulary, *, echo: bool) -> None:
        self._generation, self._vocabulary, self._echo = generation, vocabulary, echo
        self._started: set[int] = set()
        self._prompts: dict[int, pb.Choice] = {}  # what its choices repeat, by the first of them

    def encode(self, deltas: Sequence[Delta]) -> pb.GenerateResponse:
        generation = self._generation
        response = pb.GenerateResponse(id=generation.id)
        if generation.names_weights:
            response.weight_version = generation.weight_version
        for delta in deltas:
            choice = response.choices.add(
                index=delta.choice_index,
                text=delta.text,
                reasoning=delta.reasoning,
                token_ids=delta.token_ids,
                logprobs=[self._logprobs(*token[:3]) for token in delta.scored_tokens],
                finish_reason=_FINISH_REASONS[delta.finish_reason],
            )
            for _, text, call, opens in delta.parts:
                if call is not None:
                    names = {"id": call.id, "name": call.name} if opens else {}
                    choice.tool_calls.add(index=call.position, arguments_json=text, **names)
            if delta.finish_reason:
                output = generation.choices[delta.choice_index]
                choice.routed_experts = output.routed_experts() or b""
                for span in output.weight_versions if generation.names_weights else ():
                    choice.weight_versions.add(**span._asdict())
            if delta.choice_index not in self._started:
                self._started.add(delta.choice_index)
                self._add_prompt(choice)
        if generation.finished:
            response.usage.MergeFrom(pb.Usage(**asdict(generation.usage)))
        return response

    def _add_prompt(self, choice: pb.Choice) -> None:
        if not self._generation.returns_prompt:
            return
        output = self._generation.choices[choice.index]
        if (first := output.index - output.request.choice) not in self._prompts:
            self._prompts[first] = self._prompt_of(output)
        choice.MergeFrom(self._prompts[first])

    def _prompt_of(self, output: ChoiceOutput) -> pb.Choice:
        choice, ids = pb.Choice(), output.request.prompt_ids
        if output.prompt_logprobs:
            pairs = zip(ids[1:], output.prompt_logprobs, strict=True)
            choice.prompt_logprobs.extend(
                self._logprobs(id_, each.sampled, each.top) for id_, each in pairs
            )
        if self._echo:
            choice.prompt_text = self._vocabulary.decode(ids)
            choice.prompt_token_ids.extend(ids)
        return choice

    def _logprobs(
        self, token_id: int, logprob: float, top: Iterable[tuple[int, float]]
    ) -> pb.PositionLogprobs:
        bytes_of = self._vocabulary.token_bytes
        sampled, *others = (
            pb.TokenLogprob(token_id=id_, logprob=value, token_bytes=bytes_of(id_))
            for id_, value in ((token_id, logprob), *top)
        )
        return pb.PositionLogprobs(sampled=sampled, top=others)
