"""One episode under way. Drawn tokens are never encoded again: each turn appends its own to those before."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.sampling import Question, Rollout, Sampling
from nibble.system.seeds import derive_seed
from nibble.tasks import Score
from nibble.tasks.environment import (
    Action,
    Ending,
    Feedback,
    Limit,
    Messages,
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
    longest: int
    """Tokens in a sequence."""
    sees_special_tokens: bool = False


class Episode:
    _opening: Opening
    _ending: Ending

    def __init__(self, number: int, start: Start, luck: int, rules: Rules) -> None:
        self.number, self.start, self._luck, self._rules = number, start, luck, rules
        self._turns: list[Turn] = []
        self._feedback: list[Feedback] = []
        self._messages: list[Mapping[str, Any]] = []
        self._tokens: list[int] = []
        """All that the model sees now."""
        self._seen: Messages = ()
        self._known = 0
        """How many of the tokens it saw or drew in its earlier turns."""
        self._cut_by: Limit | None = None

    def hear(self, reply: Reply) -> Question | Stop | None:
        """What to ask next, of the model or of the environment."""
        if isinstance(reply, Ending):
            self._ending = reply
            return None
        try:
            return self._open(reply) if isinstance(reply, Opening) else self._go_on(reply)
        except Refusal as refusal:
            where = f"{self.start.prompt.name}, seed {self.start.seed}, turn {len(self._turns)}"
            raise Refusal(f"{where}: {refusal}") from None

    def act(self, rollout: Rollout) -> Action:
        rules, tokens = self._rules, rollout.tokens
        text = rules.sampling.cut(rules.template.decode(tokens, rules.sees_special_tokens))
        message: Mapping[str, Any] = {"role": "assistant", "content": text}
        problem = None
        if self._opening.tools:
            reply = rules.template.read(tokens, self._opening.tools)
            message, problem = reply.message, reply.problem
        if rollout.routes is not None:  # The last token of the turn before was computed only now.
            rollout.routes = rollout.routes[max(self._known - 1, 0) :].copy()
        self._turns.append(Turn(self._seen, self._tokens[self._known :], rollout, text, 0.0, self._known > 0))
        self._messages += [*(self._seen if len(self._turns) > 1 else ()), message]
        self._tokens += tokens
        return Action(text, message.get("tool_calls") or (), problem)

    @property
    def played(self) -> Played:
        drawn = [token for turn in self._turns for token in turn.tokens]
        return Played(self._opening, self._messages, drawn, self._feedback, self._ending)

    def trajectory(self, score: Score, rewards: list[float]) -> Trajectory:
        turns = [replace(turn, reward=reward) for turn, reward in zip(self._turns, rewards, strict=True)]
        return Trajectory(turns, score, self._cut_by)

    def _open(self, opening: Opening) -> Question:
        self._opening, self._seen = opening, opening.messages
        self._tokens = self._rules.template.prompt(opening.messages, opening.tools)
        if len(self._tokens) >= self._rules.longest:
            raise Refusal(
                f"the first observation's {len(self._tokens)} tokens leave no room within "
                f"{self._rules.longest}, the lesser of max_length and the model's own limit"
            )
        return self._question()

    def _go_on(self, feedback: Feedback) -> Question | Stop:
        rules, opening, last = self._rules, self._opening, self._turns[-1].tokens
        self._feedback.append(feedback)
        if feedback.is_last:
            self._cut_by = self._limit_of_last_turn(feedback)
            return Stop()
        self._seen = feedback.messages
        if opening.keeps_history or self._seen[0]["role"] == "tool":
            self._known = len(self._tokens)
            self._tokens += rules.template.between(last[-1], self._seen, opening.tools)
        else:
            standing = [m for m in opening.messages if m["role"] == "system" != self._seen[0]["role"]]
            self._known, self._tokens = 0, rules.template.prompt([*standing, *self._seen], opening.tools)
        if len(self._turns) >= rules.max_turns:
            self._cut_by = "max_turns"
        elif len(self._tokens) >= rules.longest:
            self._cut_by = "max_length"
        return Stop() if self._cut_by else self._question()

    def _limit_of_last_turn(self, feedback: Feedback) -> Limit | None:
        sampling, last = self._rules.sampling, self._turns[-1].tokens
        if not sampling.has_stopped(last):
            if len(last) < sampling.max_tokens:
                return "max_length"
            # An environment that steps takes a turn as it comes, so its moves need no stop token.
            if feedback.is_answer:
                return "max_tokens"
        return "environment" if feedback.is_cut else None

    def _question(self) -> Question:
        sampling, room = self._rules.sampling, self._rules.longest - len(self._tokens)
        if room < sampling.max_tokens:
            sampling = replace(sampling, max_tokens=room)
        return Question(self.number, self._tokens.copy(), sampling, derive_seed(self._luck, len(self._turns)))
