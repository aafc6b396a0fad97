"""A user's loss, in place of the policy's surrogate. It runs in the trainer's process, as gradients must."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nibble.errors import Refusal
from nibble.tasks.user.failure import Failure, describe
from nibble.tasks.user.fingerprint import fingerprint
from nibble.tasks.user.source import split
from nibble.tasks.user.worker import Named, load_named
from nibble.train.budget import is_out_of_memory
from nibble.train.rl.objective import Tokens

ARGUMENTS = ("logprobs", "old_logprobs", "sampler_logprobs", "advantages", "ratios", "entropy")


class OwnLoss:
    def __init__(self, given: str | Callable[..., Any]) -> None:
        self._function: Any = given
        if isinstance(given, str):
            if ":" not in given:  # As when a run that was given a function resumes without it.
                raise Refusal(
                    f"the loss is {given!r}; give it as FILE.py:NAME, or in Python as loss=FUNCTION"
                )
            file, self.name, weight = split(given)
            if weight is not None:
                raise Refusal(f"a loss takes no weight, and {given} has one")
            source = file.read_bytes()
            if isinstance(found := load_named(Named(file, self.name, source)), Failure):
                raise Refusal(f"the loss {given} cannot be loaded: {found.place} {found.cause}")
            self._function, self.digest = found, hashlib.sha256(f"{self.name}:".encode() + source).hexdigest()
        else:
            self.name, self.digest = getattr(given, "__name__", "function"), fingerprint(given)
        signature = inspect.signature(self._function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self._wanted = [name for name in ARGUMENTS if takes_all or name in signature.parameters]
        if "reference_logprobs" in signature.parameters:
            self._wanted.append("reference_logprobs")
        try:
            signature.bind(**dict.fromkeys(self._wanted))
        except TypeError as error:
            raise Refusal(
                f"the loss {self.name} cannot be called: {error}. It may take {', '.join(ARGUMENTS)} "
                "and reference_logprobs"
            ) from None
        self.needs_reference = "reference_logprobs" in self._wanted

    def __call__(self, tokens: Tokens, ratios_N: Tensor) -> Tensor:
        """One value a token, so that neither micro-batches nor ranks bear on the result."""
        known = tokens._asdict() | {"ratios": ratios_N}
        try:
            losses_N = self._function(**{name: known[name].clone() for name in self._wanted})
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Refusal(f"the loss {self.name} raised {describe(error)}") from error
        if not isinstance(losses_N, Tensor) or losses_N.shape != ratios_N.shape:
            found = (
                f"the shape {list(losses_N.shape)}" if isinstance(losses_N, Tensor) else f"{losses_N!r:.40}"
            )
            raise Refusal(
                f"the loss {self.name} must return a tensor with a value for each of its {len(ratios_N)} "
                f"tokens, not {found}; nibble takes the mean"
            )
        if tokens.logprobs.requires_grad and not losses_N.requires_grad:
            raise Refusal(f"the loss {self.name} has no gradient; make it from logprobs, ratios or entropy")
        return losses_N.to(ratios_N.dtype)
