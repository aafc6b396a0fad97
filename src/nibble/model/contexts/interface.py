"""A context owns all that looks at other tokens or other ranks.

Training, prefill and decoding differ in it alone. T counts the tokens of a pass, and S those that this
rank holds between layers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from nibble.model.contexts.lookup import Lookup
from nibble.ops.add_norm.reference import Norm
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.pools import Pooling
from nibble.ops.attend.shared_kv import Sight
from nibble.ops.choose import Operations
from nibble.ops.linear.projection import Projection
from nibble.ops.rope.reference import angles_at, frequencies
from nibble.ops.rope.rotary import Rotary

Route = Callable[[Tensor], tuple[Tensor, Tensor]]
Run = Callable[[Tensor, Tensor, Tensor], Tensor]
"""This rank's experts, on tokens with their choices and mixing weights."""


class Context(ABC):
    live: Tensor | None = None
    """Of the rows that a router is given. False for those that only pad a decoding step."""
    chosen: dict[int, Tensor] | None = None
    """Unless it is None, each router leaves its choices here, by its layer."""
    is_recomputing = False
    tile = 0
    """Unless it is 0, the parts that can take so many tokens at a time do. See `contexts.tiles`."""

    def __init__(self, ops: Operations, tokens_T: Tensor, positions_T: Tensor) -> None:
        self.ops, self.tokens, self.positions = ops, tokens_T, positions_T
        self.carried: dict[tuple[int, str], Tensor] = {}
        """What a part leaves for later blocks, by a layer and a name. No entry is ever replaced.

        Activation checkpointing passes their gradients on. The model drops them at the end of a pass.
        """
        self._angles: dict[tuple[Rotary, int], Tensor] = {}

    def angles(self, rotary: Rotary, back: int = 0) -> Tensor:
        """Of the position `back` before each token's own."""
        if (found := self._angles.get((rotary, back))) is None:
            positions_T = self.positions - back if back else self.positions
            frequencies_F = frequencies(rotary, self.positions.device)
            found = self._angles[rotary, back] = angles_at(positions_T, frequencies_F, rotary.amplitude)
        return found

    @cached_property
    def routed_tokens(self) -> Tensor:
        """Those of the rows that a router is given."""
        return self.tokens

    def routes(self, layer: int) -> Tensor | None:
        """The experts [S, K] that a sampler chose, if they are to be taken again."""
        return None

    @abstractmethod
    def gather(self, x_SD: Tensor) -> Tensor:
        """All the tokens."""

    @abstractmethod
    def scatter(self, partial_TD: Tensor) -> Tensor:
        """The sum of the tensor ranks' results, for this rank's tokens."""

    @abstractmethod
    def through_experts(self, route: Route, run: Run, x_SD: Tensor) -> Tensor:
        """Each token's weighted sum over its experts, on whichever ranks they are."""

    @abstractmethod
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
        """Where keys and values have fewer heads, neighbouring heads of queries share one.

        For sinks, which are in fp32, see `ops.attend.sinks`.
        """

    def attend_rotated(
        self,
        layer: int,
        q_THK: Tensor,
        k_TGK: Tensor,
        v_TGK: Tensor,
        rotary: Rotary,
        norms: Sequence[Norm],
        scale: float,
        mask: Mask,
        sinks_H: Tensor | None,
    ) -> Tensor:
        """With queries and keys normed, if there are norms, and rotated."""
        q_THK, k_TGK = self.ops.rope((q_THK, k_TGK), self.angles(rotary), rotary.interleaved, norms)
        return self.attend(layer, q_THK, k_TGK, v_TGK, scale, mask, sinks_H)

    def attend_carried(self, layer: int, source: int, q_THK: Tensor, scale: float, mask: Mask) -> Tensor:
        """Over the `keys` and `values` that the layer `source` attended over and left in `carried`."""
        k_TGK, v_TGV = self.carried[source, "keys"], self.carried[source, "values"]
        return self.attend(layer, q_THK, k_TGK, v_TGV, scale, mask)

    @abstractmethod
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
        """See `ops.attend.latent`."""

    @abstractmethod
    def selects(self, layer: int, topk: int) -> bool:
        """Whether this layer's indexer has to run. Up to `topk` keys, sparse attention is dense attention."""

    @abstractmethod
    def select(
        self, layer: int, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, topk: int, pool: int = 1
    ) -> None:
        """Chooses and remembers each query's keys.

        With a `pool` size, `k_TI` are pools'. It takes `topk` tokens in whole pools, and the open pool.
        """

    def select_pools(
        self, layer: int, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, count: int, size: int
    ) -> None:
        """Chooses and remembers each query's pools, for `attend_shared`."""
        raise NotImplementedError

    def attend_shared(
        self, layer: int, q_THK: Tensor, kv_TK: Tensor, pools_TK: Tensor | None, sight: Sight, sinks_H: Tensor
    ) -> Tensor:
        """See `ops.attend.shared_kv`."""
        raise NotImplementedError

    def pool(
        self,
        layer: int,
        name: str,
        pooling: Pooling,
        values_TY: Tensor,
        gates_TY: Tensor | None = None,
        bias_SY: Tensor | None = None,
    ) -> Tensor:
        """Each pool in the row of its last token; see `ops.attend.pools`. Gates come with a bias."""
        inputs_TX = values_TY if gates_TY is None else torch.cat((values_TY, gates_TY), 1)
        return self._pool(layer, name, pooling, inputs_TX, bias_SY)

    def _pool(
        self, layer: int, name: str, pooling: Pooling, inputs_TX: Tensor, bias_SY: Tensor | None
    ) -> Tensor:
        raise NotImplementedError

    def convolve(self, layer: int, x_TC: Tensor, weight_CW: Tensor, store: str = "tail") -> Tensor:
        """Each channel by itself, along each token's own sequence. The last tap is the token's.

        `store` names the layer's state that holds the inputs before a step.
        """
        raise NotImplementedError

    def recur(self, layer: int, *inputs_T: Tensor) -> Tensor:
        """From queries, keys, values, decays and rates; see `ops.recur.reference`."""
        raise NotImplementedError

    def scan(self, layer: int, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor) -> Tensor:
        """See `ops.recur.scan`."""
        raise NotImplementedError

    def look_up(self, lookup: Lookup, dtype: torch.dtype) -> Tensor:
        """Each token's row."""
        raise NotImplementedError
