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
                finish_reason=_FINISH_REASONS[delta.finish_reason],
            )
            for id_, logprob, top, _ in delta.scored_tokens:
                self._score(choice.logprobs.add(), id_, logprob, top)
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
            for id_, each in zip(ids[1:], output.prompt_logprobs, strict=True):
                self._score(choice.prompt_logprobs.add(), id_, each.sampled, each.top)
        if self._echo:
            choice.prompt_text = self._vocabulary.decode(ids)
            choice.prompt_token_ids.extend(ids)
        return choice

    def _score(
        self,
        position: pb.PositionLogprobs,
        token_id: int,
        logprob: float,
        top: Iterable[tuple[int, float]],
    ) -> None:
        """Fill it in place: a message that is made apart gets memory of its own, and is copied."""
        bytes_of, sampled, add = self._vocabulary.token_bytes, position.sampled, position.top.add
        sampled.token_id, sampled.logprob = token_id, logprob
        sampled.token_bytes = bytes_of(token_id)
        for id_, value in top:
            add(token_id=id_, logprob=value, token_bytes=bytes_of(id_))
