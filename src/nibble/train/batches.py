"""Cuts a step's examples into micro-batches, and deals them to the data-parallel ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nibble.data.template import Example
from nibble.model.contexts.prefix import Prefix, PrefixContext
from nibble.model.language_model import LanguageModel
from nibble.model.recompute import Savings
from nibble.ops.score.reference import Scores
from nibble.ops.score.truncation import WHOLE, Truncation
from nibble.ops.tree import TokenTree
from nibble.system.pinned import sent

Unit = Sequence[Example]
"""Examples that stay in one micro-batch, as a loss may need of a pair."""


class Sharing(NamedTuple):
    """A micro-batch's part in a prefix that several share."""

    prefix: Prefix
    leads: bool
    savings: Savings | None

    @property
    def skipped(self) -> int:
        """The tokens that it does not compute."""
        return 0 if self.leads else self.prefix.length


class MicroBatch:
    def __init__(
        self, model: LanguageModel, tree: TokenTree, examples: Sequence[Example], span: slice, padded: int
    ):
        self.model, self.tree, self.padded = model, tree, padded
        self.sharing: Sharing | None = None
        self.span = span
        """Which of the step's trained tokens, laid end to end, are scored here."""
        nodes = [path[len(e.prompt) - 1 :] for path, e in zip(tree.paths, examples, strict=False)]
        targets = np.fromiter(chain.from_iterable(example.completion for example in examples), np.int64)
        pairs = np.concatenate([np.empty(0, np.int64), *nodes]) * model.architecture.vocabulary + targets
        if any(example.mask is not None for example in examples):
            pairs = pairs[np.concatenate([e.mask or [True] * len(e.completion) for e in examples])]
        distinct, inverse = np.unique(pairs, return_inverse=True)
        self.nodes, self.targets, self.inverse = (
            sent(array, model.ranks.device)
            for array in (*np.divmod(distinct, model.architecture.vocabulary), inverse)
        )
        self._examples = examples
        self._known: tuple[list[object], Tensor] | None = None

    @property
    def routes(self) -> Tensor | None:
        """Made for each pass, since those of a whole step would take memory that the plan does not count."""
        routes_TLK = _routes(self.tree, self._examples)
        return None if routes_TLK is None else sent(routes_TLK, self.model.ranks.device).int()

    def score(self, temperature: float = 1.0, entropy: bool = True, truncation: Truncation = WHOLE) -> Scores:
        """The log-probability of each trained token, and the entropy where it was sampled."""
        scores = self.model.score(self.hidden(self.model), self.targets, temperature, entropy, truncation)
        return Scores(*(part.index_select(0, self.inverse) for part in scores))

    def hidden(self, model: LanguageModel) -> Tensor:
        """The final hidden state before each of `targets`. `inverse` leads from trained tokens to those."""
        if self._known and self._known[0] == _weights_of(model):
            return self._known[1]
        self.begin_dropout(model)
        if not self.sharing:
            return model(model.context(self.tree, self.padded, self.routes)).index_select(0, self.nodes)
        (prefix, leads, savings), skipped = self.sharing, self.sharing.skipped
        sizes = model.ranks, model.kernels, self.padded - skipped
        context = PrefixContext(model.context, self.tree, prefix, leads, *sizes, self.routes)
        return model(context, savings).index_select(0, self.nodes - skipped)

    @contextmanager
    def knowing(self, hidden_ND: Tensor) -> Iterator[None]:
        """Within, `hidden` gives these, but not for a teacher or for another LoRA."""
        self._known = _weights_of(self.model), hidden_ND
        try:
            yield
        finally:
            self._known = None

    def begin_dropout(self, model: LanguageModel) -> None:
        if model.dropout:
            model.dropout.begin(self.tree.tokens)


@dataclass(frozen=True)
class MicroBatches:
    """Sequences as nibble's own loops hand them to the trainer. If memory runs out, they are cut anew."""

    cut: Callable[[int], Iterable[MicroBatch]]
    """From the most tokens in one to this rank's micro-batches."""
    lengths: Sequence[int] = ()
    """The trained tokens of each sequence."""

    @property
    def count(self) -> int:
        return sum(self.lengths)

    @staticmethod
    def of_examples(model: LanguageModel, examples: Sequence[Example]) -> "MicroBatches":
        return MicroBatches(partial(micro_batches, model, examples), [each.trained for each in examples])

    @staticmethod
    def of_units(model: LanguageModel, units: Sequence[Unit]) -> "MicroBatches":
        lengths = [example.trained for unit in units for example in unit]
        return MicroBatches(lru_cache(1)(partial(unit_batches, model, units)), lengths)


def _weights_of(model: LanguageModel) -> list[object]:
    return [model, *(projection.lora for projection in model.projections.values())]


def trained_tokens(examples: Iterable[Example]) -> int:
    return sum(example.trained for example in examples)


def micro_batches(model: LanguageModel, examples: Sequence[Example], budget: int) -> list[MicroBatch]:
    """This rank's share. All ranks get equally many, padded alike, since they exchange tokens in step."""
    return deal(
        model, examples, cuts_of(examples, slice(0, len(examples)), budget, most_in_one(model, len(examples)))
    )


def unit_batches(model: LanguageModel, units: Sequence[Unit], budget: int) -> list[MicroBatch]:
    """As `micro_batches`, but it cuts only between units, and finds for itself what neighbours share."""
    cuts, examples, most = [], list[Example](), most_in_one(model, len(units))
    start = tokens = count = 0
    for unit in units:
        added = tree_tokens(unit, after=examples[-1] if count else None)
        if count and (tokens + added > budget or count == most):
            cuts.append(slice(start, len(examples)))
            start, tokens, count, added = len(examples), 0, 0, tree_tokens(unit)
        examples += unit
        tokens, count = tokens + added, count + 1
    return deal(model, examples, [*cuts, slice(start, len(examples))])


def tree_tokens(examples: Unit, after: Example | None = None) -> int:
    """At most how many tokens they add to a tree that holds the example which they come `after`."""
    read = [np.array([*e.prompt, *e.completion[:-1]] if e else [], np.int64) for e in (after, *examples)]
    total = 0
    for earlier, own in pairwise(read):
        same = earlier[: len(own)] == own[: len(earlier)]
        total += len(own) - (len(same) if same.all() else int(same.argmin()))
    return total


def most_in_one(model: LanguageModel, count: int) -> int:
    """Of `count` examples, so that no replica and no pipeline stage is idle."""
    return -(-count // (model.ranks.dp * model.ranks.pp))


def deal(model: LanguageModel, examples: Sequence[Example], cuts: list[slice]) -> list[MicroBatch]:
    """This rank's micro-batches, one of each round of cuts."""
    dp, rank = model.ranks.dp, model.ranks.groups.dp.rank()
    cuts = cuts + [slice(0, 0)] * (-len(cuts) % dp)
    offsets = [0, *accumulate(example.trained for example in examples)]
    share = []
    for start in range(0, len(cuts), dp):
        trees = [_tree(examples[cut]) for cut in cuts[start : start + dp]]
        cut = cuts[start + rank]
        span = slice(offsets[cut.start], offsets[cut.stop])
        share.append(MicroBatch(model, trees[rank], examples[cut], span, max(map(len, trees))))
    return share


def _tree(examples: Sequence[Example]) -> TokenTree:
    """The last token predicts nothing. A rank with no example still runs one token."""
    return TokenTree([[*example.prompt, *example.completion[:-1]] for example in examples] or [[0]])


def _routes(tree: TokenTree, examples: Sequence[Example]) -> np.ndarray | None:
    """Where a sampler routed one shared token in two ways, the later example decides."""
    routes = [example.routes for example in examples if example.routes is not None]
    if not routes or len(routes) < len(examples):  # A stored run may go on from samples that have none.
        return None
    routes_TLK = np.empty((len(tree), *routes[0].shape[1:]), routes[0].dtype)
    for path, route in zip(tree.paths, routes, strict=True):
        routes_TLK[path] = route
    return routes_TLK


def cuts_of(
    examples: Sequence[Example], among: slice, budget: int, most: int, skipped: int = 0
) -> list[slice]:
    """Each has up to `most` examples, and up to `budget` tokens beyond the `skipped` that all begin with."""
    cuts, start, tokens = [], among.start, 0
    for number, example in enumerate(examples[among], start):
        whole = len(example.prompt) + len(example.completion) - 1 - skipped
        shares_prompt = number > start and example.prompt == examples[number - 1].prompt
        tokens += len(example.completion) - 1 if shares_prompt else whole - example.shared * (number > start)
        if number > start and (tokens > budget or number - start == most):
            cuts.append(slice(start, number))
            start, tokens = number, whole
    return [*cuts, slice(start, among.stop)]
