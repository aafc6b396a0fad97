"""A sampler that says what it is told to, for tests of tasks that need no model."""

from types import SimpleNamespace

from nibble.sampling import Rollout

ALONE = SimpleNamespace(
    ranks=SimpleNamespace(from_first=lambda work: work(), device=SimpleNamespace(type="cpu")),
    architecture=SimpleNamespace(max_positions=9999),
)


class Reciter:
    def __init__(self, template, turns):
        """In `sample`, `turns` are the answers of a group, in turn."""
        self.template, self.turns, self.read = template, turns, []

    def sample(self, prompts, count, sampling, seed, is_over=None, watch=None):
        return [[self._say(self.turns[n % len(self.turns)], sampling) for n in range(count)] for _ in prompts]

    def converse(self, asker, episodes, longest):
        answers, turns = [], [iter(self.turns) for _ in range(episodes)]
        while (questions := asker.exchange(answers)) is not None:
            self.read += [self.template.tokenizer.decode(question.tokens) for question in questions]
            answers = [
                (each.episode, self._say(next(turns[each.episode]), each.sampling)) for each in questions
            ]

    def _say(self, text, sampling):
        tokens = [*self.template.encode(text), self.template.end_of_turn][: sampling.max_tokens]
        return Rollout(tokens, [0.0] * len(tokens))


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
