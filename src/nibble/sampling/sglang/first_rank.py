"""Work that the first rank does for all."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nibble.errors import Refusal
from nibble.sampling.sglang.client import Lost


class FirstRank:
    def __init__(self, size: int) -> None:
        # NCCL would give up on the first rank after ten minutes, and a large server takes longer to start.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1)) if size > 1 else None

    def __call__[T](self, work: Callable[[], T]) -> T:
        """Every rank must call, and each gets the result or the failure."""
        if self._group is None:
            return work()
        if dist.get_rank() == 0:
            try:
                result = work()
            except Exception as error:
                self._share((None, Lost(str(error)) if isinstance(error, Lost) else Refusal(str(error))))
                raise
            self._share((result, None))
            return result
        result, failure = self._share(None)
        if failure:
            raise failure
        return result

    def _share(self, outcome: Any) -> Any:
        box = [outcome]
        dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]
