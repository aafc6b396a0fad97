"""An agent's episode: its calls are answered from the policy, and kept as the tokens that were sampled.

A call that goes on from an earlier answer continues that sequence. Any other begins a branch. All of an
episode's branches are trained on, with its one advantage.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

from nibble.data.messages import REASONING_KEYS
from nibble.endpoint import Piece, Rejected
from nibble.endpoint.bodies import read_object
from nibble.endpoint.chat import Chat
from nibble.endpoint.errors import JSON, as_json, error_body, status_of, unimplemented
from nibble.endpoint.exchange import EVENTS, Exchange
from nibble.endpoint.routes import EXCHANGES, MODELS, listed
from nibble.endpoint.served import TOO_LONG, Served
from nibble.errors import Refusal
from nibble.sampling import Question, Rollout
from nibble.sampling.stops import StopStrings
from nibble.system.progress import notice
from nibble.system.seeds import derive_seed
from nibble.tasks import Dropped
from nibble.tasks.environment import (
    Action,
    Feedback,
    Limit,
    Messages,
    ModelAnswer,
    ModelCall,
    Opening,
    Reply,
    Start,
    Stop,
)
from nibble.tasks.user.agent import MODEL
from nibble.train.rl.episode import Episode, Rules
from nibble.train.rl.trajectory import Turn

MOST_CALLS_UNSAMPLED = 16
"""In a row. An agent that tries again for ever would otherwise never end."""
LIMITS: dict[str | None, Limit] = {TOO_LONG: "max_length", "max_turns": "max_turns"}

_served, _say_once = lru_cache(8)(Served), cache(notice)


@dataclass(eq=False)
class _Branch:
    tokens: list[int] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)


class AgentEpisode(Episode):
    _exchange: Exchange
    _question_asked: Question

    def __init__(self, number: int, start: Start, rules: Rules) -> None:
        super().__init__(number, start, rules)
        template = self._rules.template
        self._served = _served(MODEL, template, rules.longest, template.known_tokens)
        self._branches: list[_Branch] = []
        """The one with the latest call comes last."""
        self._chats: dict[str, tuple[Sequence[int], list[int]]] = {}
        """For each chat that ends with an answer of the policy's, the tokens of its prompt and answer."""
        self._pieces: list[Piece] = []
        self._unsampled, self._last_refusal = 0, ""

    def hear(self, reply: Reply | Dropped) -> Question | Action | Stop | None:
        if isinstance(reply, Feedback):
            return self._end(reply)
        if not isinstance(reply, ModelCall):
            self._chats, self._branches = {}, []
            return super().hear(reply)
        try:
            if (reply.method, reply.path) != ("GET", MODELS):
                return self._take(reply)
            answer = ModelAnswer(as_json(listed([self._served])), JSON)
        except Refusal as refusal:
            limit = LIMITS.get(refusal.code) if isinstance(refusal, Rejected) else None
            self._cut_by, self._last_refusal = limit or self._cut_by, f" Its last was refused: {refusal}"
            if limit == "max_length":
                self.outgrew = f"{self._where}: {str(refusal).removesuffix('.')}"
            answer = ModelAnswer(as_json(error_body(refusal)), JSON, status_of(refusal), bool(limit))
        self._unsampled += 1
        if self._unsampled <= MOST_CALLS_UNSAMPLED:
            return Action("", answer=answer)
        return self._end(Feedback(is_last=True)) if answer.is_limit else self._drop("only repeats its calls")

    def act(self, rollout: Rollout) -> Action | Question:
        exchange, sampling = self._exchange, self._question_asked.sampling
        has_stopped, rules = sampling.has_stopped(rollout.tokens), self._rules
        self._pieces.append(
            Piece(len(self._pieces), rollout.tokens, rollout.logprobs, "stop" if has_stopped else "length")
        )
        self._cut_by = None  # An answer that the agent itself keeps short is not cut.
        if not has_stopped and len(self._question_asked.tokens) + len(rollout.tokens) == rules.longest:
            self._cut_by = "max_length"
        elif not has_stopped and len(rollout.tokens) == rules.sampling.max_tokens:
            self._cut_by = "max_tokens"
        text = self._keep(list(self._question_asked.tokens), rollout)
        if len(self._pieces) < exchange.ask.count:
            return self._question()
        if exchange.ask.streams:
            answer = ModelAnswer(exchange.events(self._pieces) + exchange.last_events(), EVENTS)
        else:
            answer = ModelAnswer(as_json(exchange.whole(self._pieces)), JSON)
        self._messages += self._seen if self._messages else ()
        for piece in self._pieces:
            self._messages.append(self._note_answer(piece))
        return Action(text, answer=answer)

    def _take(self, call: ModelCall) -> Question:
        if call.method != "POST" or call.path not in EXCHANGES:
            raise Rejected(404, f"nibble does not implement {call.method} {call.path:.200}")
        values, name = read_object(call.body), f"{derive_seed(self.start.random_state, len(self._turns)):x}"
        if (kind := EXCHANGES[call.path]) is Chat:
            exchange: Exchange = Chat(self._served, values, name, self._continue)
        else:
            exchange = kind(self._served, values, name)
            self._seen = [{"role": "user", "content": self._served.spell(exchange.ask.prompts[0])}]
        ask, own = exchange.ask, self._rules.sampling
        if ask.needs_scoring or not ask.max_tokens:
            raise unimplemented("top_logprobs, or the scores of a prompt, for an agent in training")
        if len(self._turns) + ask.count > self._rules.max_turns:
            raise Rejected(
                400, f"the episode has used its {self._rules.max_turns} calls (max_turns)", "max_turns"
            )
        for key in ("temperature", "top_k", "top_p", "min_p"):
            if values.get("sampling_params", values).get(key) is not None and getattr(ask, key) != getattr(
                own, key
            ):
                _say_once(f"The agent sets {key}. nibble samples with the run's, as the loss assumes.")
        exchange.ask = replace(ask, stop=(*ask.stop, *(own.stop.strings if own.stop else ())))
        if not self._turns:
            self._opening = Opening(self._seen)
        self._exchange, self._pieces, self._unsampled = exchange, [], 0
        return self._question()

    def _continue(self, chat: Chat) -> list[int] | None:
        """An answer's text need not encode to the tokens that were sampled, so those are reused."""
        end = max((n for n, each in enumerate(chat.messages, 1) if each["role"] == "assistant"), default=0)
        self._seen, added = chat.messages, chat.messages[end:]
        earlier = self._chats.get(_gist(chat, chat.messages[:end]))
        if not (earlier and added and {message["role"] for message in added} <= {"user", "tool"}):
            return None
        names = {
            call.get("id"): call["function"]["name"] for call in chat.messages[end - 1].get("tool_calls", ())
        }
        added = [
            {"name": names[m["tool_call_id"]], **m} if m.get("tool_call_id", 0) in names else m for m in added
        ]
        with suppress(Refusal):  # The template then writes the whole chat, or says why it cannot.
            between = chat.template.between(earlier[1][-1], added, chat.tools)
            self._seen = added
            return [*earlier[0], *earlier[1], *between]
        return None

    def _question(self) -> Question:
        ask, rules = self._exchange.ask, self._rules
        prompt = ask.prompts[len(self._pieces) // ask.samples]
        sampling = replace(
            rules.sampling,
            max_tokens=min(ask.max_tokens, rules.sampling.max_tokens, rules.longest - len(prompt)),
            stop_tokens=ask.stop_tokens,
            stop=StopStrings.of(ask.stop, rules.template),
        )
        seed = derive_seed(self.start.random_state, len(self._turns))
        self._question_asked = Question(self.number, prompt, sampling, seed)
        return self._question_asked

    def _keep(self, prompt: list[int], rollout: Rollout) -> str:
        continued = (branch for branch in self._branches if prompt[: len(branch.tokens)] == branch.tokens)
        branch = max(continued, key=lambda each: len(each.tokens), default=None) or _Branch()
        known, text = len(branch.tokens), self._rules.template.decode(rollout.tokens)
        if rollout.routes is not None:  # The last token of the turn before was computed only now.
            rollout.routes = rollout.routes[max(known - 1, 0) :].copy()
        branch.turns.append(Turn(self._seen, prompt[known:], rollout, text, 0.0, known > 0))
        branch.tokens = prompt + rollout.tokens
        self._branches = [*(other for other in self._branches if other is not branch), branch]
        self._turns = [turn for each in self._branches for turn in each.turns]
        return text

    def _note_answer(self, piece: Piece) -> Mapping[str, Any]:
        """Returns it as a reward function sees it."""
        if not isinstance(chat := self._exchange, Chat):
            return {"role": "assistant", "content": self._rules.template.decode(piece.tokens)}
        answer, sent = chat.answers[piece.number], chat.message(piece.number)
        if not answer.text.was_cut and len(sent.get("tool_calls", ())) == len(answer.calls):
            self._chats[_gist(chat, [*chat.messages, sent])] = chat.ask.prompts[0], list(piece.tokens)
        parts = {"reasoning_content": answer.reasoning, "tool_calls": answer.calls}
        return {"role": "assistant", "content": answer.content} | {k: v for k, v in parts.items() if v}

    def _end(self, feedback: Feedback) -> Stop:
        if not self._turns:
            return self._drop("ended with no answer from the model at base_url")
        self._feedback = [*[Feedback()] * (len(self._turns) - 1), feedback]
        return Stop()

    def _drop(self, cause: str) -> Stop:
        where = f"{self.start.prompt.name}, seed {self.start.seed}"
        self.dropped = Dropped(f"{where}: the agent {cause}.{self._last_refusal}".removesuffix("."), cause)
        return Stop(is_dropped=True)


def _gist(chat: Chat, messages: Messages) -> str:
    """Equal for two chats that say the same, however a client stored and wrote their messages."""

    def of_call(call: Mapping[str, Any]) -> Any:
        arguments = (function := call.get("function", call)).get("arguments")
        with suppress(TypeError, ValueError):
            arguments = json.loads(arguments)
        return function.get("name"), arguments

    def of_message(message: Mapping[str, Any]) -> Any:
        if message["role"] != "assistant":
            return message
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
        calls = list(map(of_call, message.get("tool_calls", ())))
        return (message["content"] or "").strip(), reasoning.strip(), calls

    whole = chat.tools, chat.template.options, list(map(of_message, messages))
    return f"{derive_seed(json.dumps(whole, sort_keys=True)):x}"
