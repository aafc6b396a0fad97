"""A group that outgrows a micro-batch still computes its prompt once. See `model.contexts.prefix` for how."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from nibble.data.template import Example
from nibble.model.contexts.prefix import Prefix
from nibble.model.language_model import LanguageModel
from nibble.ops.attend.sizes import BLOCK
from nibble.train.batches import MicroBatch, Sharing, cuts_of, deal, most_in_one
from nibble.train.budget import Budget

COST_OF_RECOMPUTING = 1 / 3
"""As a share of both passes. To make room for its followers, a leader may have to recompute every layer."""


def group_batches(
    model: LanguageModel, groups: Sequence[Sequence[Example]], tokens: int, budget: Budget
) -> list[MicroBatch]:
    """As `micro_batches` of all their examples, except for the groups that gain by sharing their prompt.

    Pipeline stages and offloaded layers take micro-batches in an order of their own, so there none shares.
    """
    examples = [example for group in groups for example in group]
    may_share = budget.may_share and not (model.pipeline or model.offload)
    shared: list[MicroBatch] = []
    others = [slice(0, len(examples))]
    for start, stop in pairwise([0, *accumulate(map(len, groups))]) if may_share else ():
        batches, end = _sharing_a_prompt(model, examples, slice(start, stop), tokens, budget)
        if batches:
            shared += batches
            others[-1:] = slice(others[-1].start, start), slice(end, len(examples))
    most = most_in_one(model, sum(each.stop - each.start for each in others))
    cuts = [cut for each in others if each.start < each.stop for cut in cuts_of(examples, each, tokens, most)]
    return shared + deal(model, examples, cuts)


def leaders_last(batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
    """A leader's forward pass comes before its followers', and the rest of its work after theirs."""
    for prefix, group in groupby(batches, lambda batch: batch.sharing and batch.sharing.prefix):
        if not prefix:
            yield from group
            continue
        leader, *followers = group
        try:
            hidden_ND = leader.hidden(leader.model)
            yield from followers
            leader.begin_dropout(leader.model)
            with leader.knowing(hidden_ND):
                yield leader
            del hidden_ND  # Or its graph would last through the next leader's forward pass.
        finally:
            prefix.clear()


def _sharing_a_prompt(
    model: LanguageModel, examples: Sequence[Example], group: slice, tokens: int, budget: Budget
) -> tuple[list[MicroBatch], int]:
    """This rank's leader and followers, if any, and where their examples end.

    Each replica has a leader, and equally many followers. Examples that would fill no round are left over.
    """
    dp, apart = model.ranks.dp, cuts_of(examples, group, tokens, len(examples))
    if len(apart) < 2 * dp:
        return [], group.start
    # The prompt's last token predicts one that is trained on, so each micro-batch computes it.
    length = max(_in_common([example.prompt for example in examples[group]]) - 1, 0)
    length -= 0 if "attend" in model.kernels.slow else length % BLOCK[model.ranks.device.type]
    first = examples[group.start]
    if (len(apart) // dp - 1) * length < COST_OF_RECOMPUTING * max(
        tokens, len(first.prompt) + len(first.completion)
    ):
        return [], group.start
    rest = slice(apart[dp].start, group.stop)
    cuts = cuts_of(examples, rest, tokens, (rest.stop - rest.start) // dp, length)
    cuts = apart[:dp] + cuts[: len(cuts) // dp * dp]
    leader, *followers = batches = deal(model, examples, cuts)
    if not (savings := budget.sharing(length, leader.padded, max(each.padded for each in followers))):
        return [], group.start
    prefix = Prefix(length)
    for batch in batches:
        batch.sharing = Sharing(prefix, batch is leader, savings[batch is not leader])
    return batches, cuts[-1].stop


def _in_common(prompts: Sequence[Sequence[int]]) -> int:
    """In sorted order, the first and the last share the least."""
    first, last = min(map(tuple, prompts)), max(map(tuple, prompts))
    return next((place for place, token in enumerate(first) if token != last[place]), len(first))
