"""One episode under way. Sampled tokens are never encoded again: each turn appends its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nibble.data import lengths
from nibble.data.template import Template
from nibble.endpoint.served import surely_fills
from nibble.errors import Refusal
from nibble.sampling import Question, Rollout, Sampling
from nibble.system.seeds import derive_seed
from nibble.tasks import Dropped, Score
from nibble.tasks.environment import (
    Action,
    Ending,
    Feedback,
    Limit,
    Messages,
    ModelCall,
    Opening,
    Played,
    Reply,
    Start,
    Stop,
)
from nibble.train.rl.trajectory import Trajectory, Turn


@dataclass(frozen=True)
class Rules:
    template: Template
    sampling: Sampling
    max_turns: int
    limit: lengths.Limit
    sees_special_tokens: bool = False

    @property
    def longest(self) -> int:
        """Tokens in a sequence."""
        return self.limit.tokens


class Episode:
    _opening: Opening
    _ending: Ending

    def __init__(self, number: int, start: Start, rules: Rules) -> None:
        self.number, self.start = number, start
        self._rules = replace(rules, template=rules.template.with_options(start.prompt.options))
        self._turns: list[Turn] = []
        self._feedback: list[Feedback] = []
        self._messages: list[Mapping[str, Any]] = []
        self._tokens: list[int] = []
        """All that the model sees now."""
        self._seen: Messages = ()
        self._known = 0
        """How many of the tokens it saw or sampled in its earlier turns."""
        self._cut_by: Limit | None = None
        self._cut_a_call: Limit | None = None
        self.dropped: Dropped | None = None
        self.outgrew: str | None = None
        """Where it no longer fitted, with the sizes."""

    def hear(self, reply: Reply | Dropped) -> Question | Action | Stop | None:
        """What to ask next, of the model or of the environment."""
        if isinstance(reply, Dropped):
            self.dropped = reply
            return None
        if isinstance(reply, Ending):
            self._ending = reply
            return None
        assert not isinstance(reply, ModelCall)
        try:
            return self._open(reply) if isinstance(reply, Opening) else self._go_on(reply)
        except Refusal as refusal:
            self.dropped = Dropped(f"{self._where}: {refusal}", f"observation {type(reply)}")
            return Stop(is_dropped=True)

    def act(self, rollout: Rollout) -> Action | Question:
        rules, tokens = self._rules, rollout.tokens
        text = rules.sampling.cut(rules.template.decode(tokens, rules.sees_special_tokens))
        message: Mapping[str, Any] = {"role": "assistant", "content": text}
        problem = None
        if self._opening.tools:
            reply = rules.template.read(tokens, self._opening.tools)
            message, problem = reply.message, reply.problem
            if problem or message.get("tool_calls"):
                self._cut_a_call = self._cut_a_call or self._limit_reached(tokens)
        if rollout.routes is not None:
            rollout.routes = rollout.routes[-(len(self._tokens) + len(tokens) - 1 - self._computed) :].copy()
        self._turns.append(Turn(self._seen, self._tokens[self._known :], rollout, text, 0.0, self._known > 0))
        self._messages += [*(self._seen if len(self._turns) > 1 else ()), message]
        self._tokens += tokens
        return Action(text, message.get("tool_calls") or (), problem)

    @property
    def played(self) -> Played:
        sampled = [token for turn in self._turns for token in turn.tokens]
        return Played(self._opening, self._messages, sampled, self._feedback, self._ending)

    def trajectory(self, score: Score, rewards: list[float]) -> Trajectory:
        turns = [replace(turn, reward=reward) for turn, reward in zip(self._turns, rewards, strict=True)]
        return Trajectory(turns, score, self._cut_a_call or self._cut_by)

    @property
    def _computed(self) -> int:
        """The last token of a turn is computed only with the next."""
        return max(self._known - 1, 0)

    @property
    def _where(self) -> str:
        return f"{self.start.prompt.name}, seed {self.start.seed}, turn {len(self._turns)}"

    def _open(self, opening: Opening) -> Question:
        self._opening, self._seen = opening, opening.messages
        rules = self._rules
        is_huge = surely_fills(rules.template, _text_of(opening.messages), rules.longest)
        self._tokens = [] if is_huge else rules.template.prompt(opening.messages, opening.tools)
        if is_huge or len(self._tokens) >= rules.longest:
            size = (
                f"{len(_text_of(opening.messages)):,} characters"
                if is_huge
                else f"{len(self._tokens)} tokens"
            )
            raise Refusal(f"the first observation's {size} leave no room within {rules.limit.name}")
        return self._question()

    def _go_on(self, feedback: Feedback) -> Question | Stop:
        self._feedback.append(replace(feedback, messages=()))
        if feedback.is_last:
            self._cut_by = self._limit_of_last_turn(feedback)
        elif len(self._turns) >= self._rules.max_turns:
            self._cut_by = "max_turns"
        elif size := self._read(feedback.messages):
            self._cut_by, limit = "max_length", self._rules.limit.name
            self.outgrew = f"{self._where}: {size} leave no room within {limit}"
        return Stop() if feedback.is_last or self._cut_by else self._question()

    def _read(self, messages: Messages) -> str | None:
        """If they leave no room for a turn, the size of what the model would see."""
        rules, opening, last = self._rules, self._opening, self._turns[-1].tokens
        continues = opening.keeps_history or messages[0]["role"] == "tool"
        if surely_fills(rules.template, _text_of(messages), rules.longest - continues * len(self._tokens)):
            earlier = f"{len(self._tokens):,} tokens and " * continues
            return f"{earlier}an observation of {len(_text_of(messages)):,} characters"
        self._seen = messages
        if continues:
            self._known = len(self._tokens)
            self._tokens += rules.template.between(last[-1], messages, opening.tools)
        else:
            standing = [m for m in opening.messages if m["role"] == "system" != messages[0]["role"]]
            self._known, self._tokens = 0, rules.template.prompt([*standing, *messages], opening.tools)
        if len(self._tokens) < rules.longest:
            return None
        return f"{len(self._tokens):,} tokens, with the latest observation,"

    def _limit_of_last_turn(self, feedback: Feedback) -> Limit | None:
        limit = self._limit_reached(self._turns[-1].tokens)
        # An environment that steps takes a turn as it comes, so its moves need no stop token.
        if limit == "max_length" or (limit and feedback.is_answer):
            return limit
        return "environment" if feedback.is_cut else None

    def _limit_reached(self, tokens: list[int]) -> Limit | None:
        sampling = self._rules.sampling
        if sampling.has_stopped(tokens):
            return None
        return "max_length" if len(tokens) < sampling.max_tokens else "max_tokens"

    def _question(self) -> Question:
        sampling, room = self._rules.sampling, self._rules.longest - len(self._tokens)
        if room < sampling.max_tokens:
            sampling = replace(sampling, max_tokens=room)
        seed = derive_seed(self.start.random_state, len(self._turns))
        return Question(self.number, self._tokens.copy(), sampling, seed, self._computed)


def _text_of(messages: Messages) -> str:
    return "".join(str(message.get("content") or "") for message in messages)
