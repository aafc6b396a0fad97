"""The plan of one run: what it chooses, how long a sequence may be, and the refusal of what cannot fit."""

import os
from bisect import bisect, bisect_left
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from nibble.errors import Refusal
from nibble.memory import fit
from nibble.memory.advice import advice
from nibble.memory.planner import GB, host_plan, least_cache_bytes, offloaded_bytes, plan
from nibble.memory.setup import Setup, read_setup
from nibble.model.loading.placement import require_host
from nibble.model.parallel.ranks import least_of_all
from nibble.model.recompute import Savings
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.ops.attend.sizes import KEYS_WORTH_RECOMPUTING
from nibble.ops.score.reference import LOGITS_A_CHUNK
from nibble.train.distill.teacher import kind_of
from nibble.train.run.disk import require_disk
from nibble.train.run.job import Job
from nibble.train.settings import DistillSettings, DpoSettings, RlSettings, TrainSettings

LENGTH_STEP = 256
COPIES_FOR_A_KL = 5


class RunPlan:
    """A trainer's `Plan`. It reads no weight, and refuses a run in which not even short sequences fit."""

    def __init__(self, job: Job, settings: TrainSettings, ranks: int | None = None) -> None:
        ranks = ranks or int(os.environ.get("WORLD_SIZE", 1))
        setup = read_setup(job.model, _as_planned(settings), settings.micro_batch_tokens)
        device, prompt_tokens = fit.choose_device(settings.model), None if job.sampler else 0
        setup = replace(setup, device=device, prompt_tokens=prompt_tokens, least_cache=True)
        if device == "cuda":  # These are the sequences of which a micro-batch keeps the most.
            setup = replace(setup, sequence_tokens=KEYS_WORTH_RECOMPUTING)
        self._job, self._ranks, self.room = (
            job,
            ranks,
            least_of_all(settings.model, fit.room_here(device, ranks)),
        )
        setup = _with_lora_of(setup, job.adapter) if job.adapter else setup
        self._beside = _held_beside(job, setup)
        self.room -= self._beside
        self._setup = fit.with_micro_batch_chosen(fit.with_offload_chosen(setup, self.room), self.room)
        host_room = fit.host_room_here(device, sum(host_plan(self._setup)))
        self._setup = replace(self._setup, host_room=least_of_all(settings.model, host_room))
        self._savings: dict[int, Savings] = {}
        self._sharing = cache(self._plan_sharing)
        self.lora, self.micro_batch_tokens = setup.settings.lora, self._setup.tokens
        self._require_fit(self._setup, "this run")
        self._require_host(setup)
        self.longest = self._longest_in_cache() if settings.max_length else self._longest()

    def placing(self, settings: ModelSettings) -> ModelSettings:
        chosen = self._setup.settings.model
        count, with_lora = len(chosen.offloaded(self._setup.architecture.sparse_layers)), chosen.offload_lora
        if settings.offload and not count:  # Loading says why it cannot.
            return settings
        placed = {"offload": None, "offloaded_layers": count, "offload_lora": bool(with_lora)}
        return settings.model_copy(update=placed)

    def savings(self, tokens: int) -> Savings:
        if (tokens := _rounded_up(tokens)) not in self._savings:
            self._savings[tokens] = fit.with_savings_chosen(self._sized(tokens), self.room).savings
        return self._savings[tokens]

    def most_savings(self, tokens: int) -> Savings:
        return fit.with_most_savings(self._sized(tokens)).savings

    def sharing(self, prefix: int, leader: int, follower: int) -> tuple[Savings, Savings] | None:
        return self._sharing(*map(_rounded_up, (prefix, leader, follower - prefix)))

    def require_room(self, settings: TrainSettings, longest: int) -> None:
        if longest > self.micro_batch_tokens:
            self._require_fit(self._sized(longest), f"a sequence of {longest:,} tokens")
            if on_host := offloaded_bytes(sized := self._sized(longest)):
                require_host(len(on_host), sum(host_plan(sized)))
        require_disk(self._job, settings, self.lora, self._setup.architecture.lora_values(self.lora))

    def _plan_sharing(self, prefix: int, leader: int, own: int) -> tuple[Savings, Savings] | None:
        follower = replace(self._sized(prefix + own), tokens=own, prefix=prefix)
        found = fit.with_prefix_shared(self._sized(leader), follower, self.room)
        return found and (found[0].savings, found[1].savings)

    def _sized(self, tokens: int) -> Setup:
        """A micro-batch that is larger than the usual is one sequence, which RL has to sample too."""
        setup = replace(self._setup, tokens=tokens)
        if tokens <= self.micro_batch_tokens:
            return setup
        if isinstance(setup.settings, RlSettings) and setup.prompt_tokens is not None:
            setup = replace(setup, prompt_tokens=max(tokens - setup.settings.max_tokens, 0))
        return replace(setup, sequence_tokens=tokens)

    def _longest(self) -> int | None:
        """None if the model's own limit comes first."""

        def is_too_long(tokens: int) -> bool:
            return fit.least_peak(self._sized(tokens)) > self.room

        most = self._longest_in_cache()
        if (positions := most or self._setup.architecture.max_positions) <= self.micro_batch_tokens:
            return most
        if not is_too_long(positions):
            return most
        lengths = range(self.micro_batch_tokens, positions, LENGTH_STEP)
        # By doubling first, since planning a long sequence takes long.
        bound = next(2**n for n in range(64) if 2**n >= len(lengths) or is_too_long(lengths[2**n]))
        return lengths[bisect_left(lengths, True, bound // 2, min(bound, len(lengths)), key=is_too_long) - 1]

    def _longest_in_cache(self) -> int | None:
        setup, settings = self._setup, self._setup.settings
        if (
            not isinstance(settings, RlSettings)
            or setup.prompt_tokens is None
            or not settings.engine.cache_gb
        ):
            return None
        lengths = range(1, setup.architecture.max_positions + 1)
        most = bisect(lengths, settings.engine.cache_gb * GB, key=partial(least_cache_bytes, setup, settings))
        return most if most < len(lengths) else None

    def _require_host(self, asked: Setup) -> None:
        if not (on_host := offloaded_bytes(self._setup)):
            return
        try:
            require_host(len(on_host), sum(host_plan(self._setup)))
        except Refusal as refusal:
            resident = fit.with_most_recompute(asked.changed("model", offload=None, offloaded_layers=0))
            remedy = advice(resident, self._ranks, self.room, new_adapter=self._job.adapter is None)
            raise Refusal(f"{refusal}. With no offloading, {remedy}") from None

    def _require_fit(self, setup: Setup, what: str) -> None:
        offloaded, setup = setup.changed("model", offload=True), fit.with_most_savings(setup)
        if (peak := plan(setup).peak) <= self.room:
            return
        holder = "each GPU" if setup.device == "cuda" else "this machine"
        remedy = advice(setup, self._ranks, self.room, new_adapter=self._job.adapter is None)
        if setup.tokens > self.micro_batch_tokens and (longest := self._longest()):
            remedy = f"up to {longest:,} tokens fit, which is the limit if max_length is left unset"
            # A host with room for layers' inputs is one that is apart from its GPU.
            if setup.host_room and fit.least_peak(offloaded) <= self.room:
                remedy += "; with model.offload=true, this one fits too"
        teacher = f", of which the teacher takes {self._beside / GB:.3g}" if self._job.teacher else ""
        raise Refusal(
            f"{what} needs {(peak + self._beside) / GB:.3g} GB a rank{teacher}, and {holder} has room for "
            f"{(self.room + self._beside) / GB:.3g}; {remedy}"
        )


def _rounded_up(tokens: int) -> int:
    """So that few sizes have to be planned."""
    step = max(2 ** tokens.bit_length() // 16, 1)
    return -(-tokens // step) * step


def _held_beside(job: Job, setup: Setup) -> int:
    """What a run holds that SFT does not: the adapter that is DPO's reference, or a local teacher."""
    setup = setup.changed("model", offload_lora=False)  # Only the LoRA that is trained can be offloaded.
    if isinstance(setup.settings, DpoSettings):
        return plan(setup).gradients if job.adapter else 0
    if not job.teacher or (kind := kind_of(job.teacher, job.model)) == "server":
        return 0
    logits = min(setup.tokens * setup.architecture.vocabulary, LOGITS_A_CHUNK) * 4 * COPIES_FOR_A_KL
    if kind == "model":
        settings = setup.settings.model_copy(update={"lora": LoraSettings()})
        teacher = replace(read_setup(job.teacher, settings, setup.tokens), device=setup.device)
        whole = plan(fit.with_most_recompute(teacher))
        return logits + whole.weights + whole.buffers
    return logits + (plan(_with_lora_of(setup, Path(job.teacher))).gradients if kind == "adapter" else 0)


def _as_planned(settings: TrainSettings) -> TrainSettings:
    """Distillation on the student's samples needs what RL does, without the copies of the weights."""
    if not (isinstance(settings, DistillSettings) and settings.on_policy):
        return settings
    shared = {name: value for name, value in settings if name in RlSettings.model_fields}
    sizes = {"groups": settings.batch_size, "group_size": settings.samples, "max_step_kl": None}
    return RlSettings.model_construct(settings.model_fields_set & shared.keys(), **shared, **sizes)


def _with_lora_of(setup: Setup, adapter: Path) -> Setup:
    """From the adapter's config and header. Its tensors may be as large as a GPU."""
    from nibble.checkpoint.adapter import SHARED_OUTER_WEIGHTS, WEIGHTS, adapted_modules, loaded_rank

    shares = (adapter / SHARED_OUTER_WEIGHTS).exists()
    file = adapter / (SHARED_OUTER_WEIGHTS if shares else WEIGHTS)
    if not file.exists():
        return setup  # Loading it will name what is wrong.
    modules = adapted_modules(file)
    experts = "shared-outer" if shares else "each" if any(".experts." in m for m in modules) else "none"
    targets = tuple(sorted({module.rpartition(".")[2] for module in modules}))
    return setup.changed("lora", rank=loaded_rank(file), experts=experts, targets=targets)
