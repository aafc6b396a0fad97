"""Several micro-batches that begin with one prefix, which only the first of them computes.

That one leads. Wherever tokens meet, it leaves what later tokens need of the prefix, such as keys and values
or a recurrent state. The followers read those, and add up their gradients. The leader's backward pass comes
last, and carries the sums on. P counts the tokens of the prefix.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nibble.model.contexts.lookup import Lookup
from nibble.model.contexts.tree import TreeContext
from nibble.model.parallel.ranks import Ranks
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.pools import Pooling
from nibble.ops.attend.shared_kv import Sight
from nibble.ops.choose import Kernels
from nibble.ops.linear.projection import Projection
from nibble.ops.recur.scan import TreeScan
from nibble.ops.recur.waves import TreeRecurrence
from nibble.ops.tree import TokenTree


class Prefix:
    """What the leader has left. It passes through autograd's side, so activation checkpointing ignores it."""

    def __init__(self, length: int) -> None:
        self.length, self.term = length, ""
        self.values: dict[Hashable, Tensor] = {}
        self.gradients: dict[tuple[str, Hashable], Tensor] = {}
        """In fp32, by the term of the loss and the value's name."""

    def keep_apart(self, terms: Mapping[str, Tensor]) -> None:
        """For a loss whose terms each take a backward pass of their own."""
        for name, term in terms.items():
            term.register_hook(lambda _, name=name: setattr(self, "term", name))

    def clear(self) -> None:
        self.values, self.gradients, self.term = {}, {}, ""


class PrefixContext(TreeContext):
    """A leader's rows are the whole tree's. A follower's are those after the prefix.

    Attention takes the whole tree's context in both. A recurrence goes on from the state after the prefix.
    """

    def __init__(
        self,
        make_whole: Callable[[TokenTree], TreeContext],
        tree: TokenTree,
        prefix: Prefix,
        leads: bool,
        ranks: Ranks,
        kernels: Kernels,
        padded: int = 0,
        routes_TLK: Tensor | None = None,
    ) -> None:
        self._prefix, self._leads, self._skipped = prefix, leads, 0 if leads else prefix.length
        routes_TLK = None if routes_TLK is None else routes_TLK[self._skipped :]
        super().__init__(tree.after(self._skipped), ranks, kernels, padded, routes_TLK)
        rows = self._skipped + len(self._tree)
        self._whole = make_whole(tree if kernels.padded(len(tree)) == rows else tree.padded(rows))
        self._whole.first_query = self._skipped
        self._branches = self._tree.after(prefix.length - self._skipped)
        self._made: dict[Hashable, Any] = {}

    def selects(self, layer: int, topk: int) -> bool:
        """A follower may be longer than its leader, and then needs the indexer's keys."""
        return (self._leads and (layer, "index") not in self._prefix.values) or self._whole.selects(
            layer, topk
        )

    def select(
        self, layer: int, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, topk: int, pool: int = 1
    ) -> None:
        inputs = self._queries(q_THI), self._keys((layer, "index"), k_TI), self._queries(weights_TH)
        if self._whole.selects(layer, topk):
            self._whole.select(layer, *inputs, topk, pool)

    def select_pools(
        self, layer: int, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, count: int, size: int
    ) -> None:
        inputs = self._queries(q_THI), self._keys((layer, "index"), k_TI), self._queries(weights_TH)
        if self._whole.selects(layer, count * size):
            self._whole.select_pools(layer, *inputs, count, size)

    def _pool(
        self, layer: int, name: str, pooling: Pooling, inputs_TX: Tensor, bias_SY: Tensor | None
    ) -> Tensor:
        inputs_TX = self._keys((layer, name, "inputs"), inputs_TX)
        return self._own(self._whole._pool(layer, name, pooling, inputs_TX, bias_SY))

    def attend(
        self,
        layer: int,
        q_THK: Tensor,
        k_TGK: Tensor,
        v_TGV: Tensor,
        scale: float,
        mask: Mask,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        k_TGK, v_TGV = self._keys((layer, "keys"), k_TGK), self._keys((layer, "values"), v_TGV)
        return self._own(self._whole.attend(layer, self._queries(q_THK), k_TGK, v_TGV, scale, mask, sinks_H))

    def attend_carried(self, layer: int, source: int, q_THK: Tensor, scale: float, mask: Mask) -> Tensor:
        """The leader left these in the layer `source`, where their gradients also come back."""
        k_TGK, v_TGV = (
            self.carried[name] if self._leads else self._keys(name, self.carried[name])
            for name in ((source, "keys"), (source, "values"))
        )
        return self._own(self._whole.attend(layer, self._queries(q_THK), k_TGK, v_TGV, scale, mask))

    def attend_latent(
        self,
        layer: int,
        q_THK: Tensor,
        latent_TC: Tensor,
        k_T1R: Tensor,
        up: Projection,
        scale: float,
        mask: Mask,
    ) -> Tensor:
        latent_TC, k_T1R = self._keys((layer, "latent"), latent_TC), self._keys((layer, "keys"), k_T1R)
        q_THK = self._queries(q_THK)
        return self._own(self._whole.attend_latent(layer, q_THK, latent_TC, k_T1R, up, scale, mask))

    def attend_shared(
        self, layer: int, q_THK: Tensor, kv_TK: Tensor, pools_TK: Tensor | None, sight: Sight, sinks_H: Tensor
    ) -> Tensor:
        pools_TK = None if pools_TK is None else self._keys((layer, "pools"), pools_TK)
        q_THK, kv_TK = self._queries(q_THK), self._keys((layer, "keys"), kv_TK)
        return self._own(self._whole.attend_shared(layer, q_THK, kv_TK, pools_TK, sight, sinks_H))

    def look_up(self, lookup: Lookup, dtype: torch.dtype) -> Tensor:
        return self._own(self._whole.look_up(lookup, dtype))

    def convolve(self, layer: int, x_TC: Tensor, weight_CW: Tensor, store: str = "tail") -> Tensor:
        reach = weight_CW.shape[1] - 1

        def begin(x_PC: Tensor) -> tuple[Tensor, Tensor]:
            tail_WC = functional.pad(x_PC[-reach:], (0, 0, max(reach - len(x_PC), 0), 0))
            return self._recurrence_over(None).convolve(x_PC, weight_CW), tail_WC

        def go_on(tail_WC: Tensor, x_TC: Tensor) -> Tensor:
            return self._recurrence_over(reach).convolve(torch.cat((tail_WC, x_TC)), weight_CW)[reach:]

        return self._through_state((layer, store), begin, go_on, x_TC)

    def recur(self, layer: int, *inputs_T: Tensor) -> Tensor:
        def begin(*inputs_P: Tensor) -> tuple[Tensor, Tensor]:
            return self._recurrence_over(None).go_on(None, *inputs_P)

        def go_on(state_1HKV: Tensor, *inputs_T: Tensor) -> Tensor:
            return self._recurrence_over(0).go_on(state_1HKV, *inputs_T)[0]

        return self._through_state((layer, "matrix"), begin, go_on, *inputs_T)

    def scan(self, layer: int, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor) -> Tensor:
        """The scan takes no state. K tokens build one, each with a unit vector as its key and no decay."""
        (groups, size), matrix = k_TGK.shape[1:], k_TGK.shape[2] * v_THV.shape[2]

        def over(stem: int | None) -> TreeScan:
            return self._once((matrix, stem), lambda: TreeScan(self._part(stem), matrix, q_TGK.device))

        def begin(q_PGK: Tensor, k_PGK: Tensor, v_PHV: Tensor, decay_PH: Tensor) -> tuple[Tensor, Tensor]:
            faded_PH = decay_PH.double().cumsum(0)
            left_PHV = v_PHV * (faded_PH[-1] - faded_PH).exp().unsqueeze(2).to(v_PHV.dtype)
            state_KGSV = torch.einsum("pgk,pgsv->kgsv", k_PGK, left_PHV.unflatten(1, (groups, -1)))
            return over(None)(q_PGK, k_PGK, v_PHV, decay_PH), state_KGSV.flatten(1, 2)

        def go_on(state_KHV: Tensor, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor) -> Tensor:
            units_KGK = torch.eye(size, dtype=k_TGK.dtype, device=k_TGK.device)[:, None].expand(
                -1, groups, -1
            )
            k_TGK, v_THV = torch.cat((units_KGK, k_TGK)), torch.cat((state_KHV, v_THV))
            return over(size)(_after_zeros(q_TGK, size), k_TGK, v_THV, _after_zeros(decay_TH, size))[size:]

        return self._through_state((layer, "matrix"), begin, go_on, q_TGK, k_TGK, v_THV, decay_TH)

    def _keys(self, name: Hashable, x_T: Tensor) -> Tensor:
        """With a row for each token of the whole tree."""
        if self._leads:
            return _Leave.apply(self._prefix, name, self._prefix.length, x_T)
        return torch.cat((_Borrow.apply(self._prefix, name, x_T), x_T))

    def _queries(self, x_T: Tensor) -> Tensor:
        return x_T if self._leads else _after_zeros(x_T, self._skipped)

    def _own(self, x_T: Tensor) -> Tensor:
        return x_T if self._leads else x_T[self._skipped :]

    def _through_state(
        self,
        name: Hashable,
        begin: Callable[..., tuple[Tensor, Tensor]],
        go_on: Callable[..., Tensor],
        *inputs_T: Tensor,
    ) -> Tensor:
        """`begin` gives the prefix's results and a state, which `go_on` takes through the branches."""
        if not self._leads:
            return go_on(_Borrow.apply(self._prefix, name, *inputs_T), *inputs_T)
        sizes = [self._prefix.length, len(self._branches)]
        inputs_P, later = zip(*(x_T.split(sizes) for x_T in inputs_T), strict=True)
        out_P, state = begin(*inputs_P)
        return torch.cat((out_P, go_on(_Leave.apply(self._prefix, name, len(state), state), *later)))

    def _recurrence_over(self, stem: int | None) -> TreeRecurrence:
        make = partial(TreeRecurrence, device=self._ranks.device, slow=self._kernels.slow)
        return self._once(stem, lambda: make(self._part(stem)))

    def _part(self, stem: int | None) -> TokenTree:
        """The branches, below so many tokens. With None, the prefix."""
        return TokenTree([[0] * self._prefix.length]) if stem is None else self._branches.below(stem)

    def _once[Made](self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _after_zeros(x_T: Tensor, rows: int) -> Tensor:
    return torch.cat((x_T.new_zeros(rows, *x_T.shape[1:]), x_T))


class _Leave(torch.autograd.Function):
    """Leaves a tensor's first rows for the followers. Backward adds their gradient to its own."""

    @staticmethod
    def forward(ctx: Any, prefix: Prefix, name: Hashable, rows: int, x: Tensor) -> Tensor:
        ctx.place = prefix, name
        if name not in prefix.values:  # Or the layer is being recomputed.
            prefix.values[name] = x[:rows].detach().clone()
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        prefix, name = ctx.place
        if (theirs := prefix.gradients.pop((prefix.term, name), None)) is not None:
            grad = grad.clone()
            grad[: len(theirs)] += theirs
        return None, None, None, grad


class _Borrow(torch.autograd.Function):
    """What the leader left. It has a gradient if any of the follower's `alike` has."""

    @staticmethod
    def forward(ctx: Any, prefix: Prefix, name: Hashable, *alike: Tensor) -> Tensor:
        ctx.place = prefix, name
        return prefix.values[name].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        prefix, name = ctx.place
        if (key := (prefix.term, name)) in prefix.gradients:
            prefix.gradients[key] += grad
        else:
            prefix.gradients[key] = grad.to(torch.float32, copy=True)
        return (None,) * len(ctx.needs_input_grad)
