"""A step of SFT and of RL under each layout `RANKS:TP,EP,ETP[,PP]:EXPERT_LORA[:TARGETS]`, saved whole.

With ` offloaded` behind it, the experts and their LoRA are in host memory.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))

from tiny_models import adapted, random_tokens

import nibble.model.parallel.megatron  # noqa: F401 (once, before the ranks are forked)
from nibble.data.template import Example, Template
from nibble.sampling import Rollout, Sampling
from nibble.sampling.engine import core
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.sampling.engine.settings import EngineSettings
from nibble.tasks import Prompt, Score
from nibble.tasks.user.episodic import EnvironmentTask
from nibble.tasks.user.source import UserCode
from nibble.train.optimizer import Optimizer
from nibble.train.rl.groups import Collector
from nibble.train.rl.trajectory import Group, Trajectory, Turn
from nibble.train.rl.update import Policy
from nibble.train.settings import RlSettings
from nibble.train.sft.loop import mean_loss
from nibble.train.trainer import Trainer


class Echo:
    steps = 0

    def reset(self, *, seed, options):
        return "yes", {}

    def step(self, action):
        Echo.steps += 1
        return action, len(action), len(action) % 2 == 0, False, {}


def work(rank, base, folder, job):
    size, layout, experts, *targets = job.removesuffix(" offloaded").split(":")
    held = {"offloaded_layers": 99, "offload_lora": True} if job.endswith(" offloaded") else {}
    torch.set_num_threads(1)
    if size != "1":
        store = dist.FileStore(str(folder / f"{job}.store"), int(size))
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=int(size), timeout=timedelta(minutes=3)
        )
    parallel = dict(zip(("tp", "ep", "etp", "pp"), map(int, layout.split(",")), strict=False))
    targets = tuple(targets[0].split(",")) if targets else None
    model = adapted(base, experts, targets=targets, parallel=parallel, **held or {"recompute": size == "8"})
    assert bool(held) == any(each.is_offloaded for each in model.trainable.values())
    budget = 4096 if size == "1" else 30  # Several micro-batches, and not as many on every rank.
    settings = RlSettings(lr=1e-6, clip_grad=1e9, betas=(0, 0), entropy_bonus=0.1, micro_batch_tokens=budget)
    optimizer, results = Optimizer(model, settings), {}

    def whole(part):
        stored = optimizer.tensors().items()
        return {name: model.ranks.assemble(*held) for name, held in stored if name.endswith(part)}

    examples = [
        Example(random_tokens(3, seed=n).tolist(), random_tokens(9 + n, seed=9 + n).tolist())
        for n in range(5)
    ]
    before = whole("master")
    loss = mean_loss(model, examples, budget)
    results["sft"] = torch.tensor([loss, optimizer.step(1, loss)["grad_norm"]])
    results |= {f"gradient sft {name}": value for name, value in whole("exp_avg").items()}  # Since beta is 0.
    results |= {f"update {name}": value - before[name] for name, value in whole("master").items()}

    prompt = [7, 8, 9]
    sampler, submitted = EmbeddedSampler(model, settings=EngineSettings(seats=2)), []
    core.can_replay = lambda _: model.ranks.pp == 1  # Even in fp32, where it should change nothing.
    sampler.engine.keep_routes()
    submit = sampler.engine.submit
    sampler.engine.submit = lambda request: submitted.append(request) or submit(request)
    [rollouts] = sampler.sample([prompt], 5, Sampling(7, frozenset(range(0, 320, 12)), top_k=200), seed=0)
    results["drawn once"] = model.ranks.over_batches(torch.tensor(len(submitted)))
    results["samples"] = torch.tensor([p for rollout in rollouts for p in rollout.logprobs])
    assert all((rollout.routes is None) == (model.ranks.pp > 1) for rollout in rollouts)
    replayed = [Example(prompt, rollout.tokens, rollout.routes) for rollout in rollouts]
    results["loss with the sampler's routes"] = torch.tensor(mean_loss(model, replayed, budget))
    optimizer.discard_gradients()
    for rollout in rollouts:  # Routes that no router would choose, and that depend on the position alone.
        rollout.routes = np.arange((len(rollout.tokens) + 2) * 6).reshape(-1, 3, 2) * 3 % 8
    scores = [Score(float(number**2), False, "") for number in range(5)]
    figures = Policy(Trainer(optimizer), settings).update(
        2, [Group.of_answers(Prompt("", ()), prompt, rollouts, [""] * 5, scores, [False] * 5)]
    )
    results |= {f"rl {name}": torch.tensor(value) for name, value in figures.items()}
    results |= {f"rl gradient {name}": value for name, value in whole("exp_avg").items()}

    rules = RlSettings(max_tokens=3, max_turns=3)
    task = EnvironmentTask([UserCode.open(Echo)], (), None, None)
    [group] = Collector(sampler, Template(Path(base), {}), task, rules, model).play(task.prompts, 5, seed=0)
    assert bool(Echo.steps) == (rank == 0), "only the first rank plays"
    results["episodes"] = torch.tensor([p for rollout in group.rollouts for p in rollout.logprobs])
    results["episodes' rewards on every rank"] = model.ranks.total(group.rewards.float()) / int(size)

    # Episodes whose turns lie on different ranks, in an update that is far too large for its bound.
    bounded = {"lr": 3e-4, "betas": (0, 0), "ratio": "sequence", "updates": 2, "max_step_kl": 0.02}
    optimizer.settings = settings = RlSettings(
        micro_batch_tokens=budget, clip_low=0.9, clip_high=9, **bounded
    )
    turns = [Turn((), e.prompt, Rollout(e.completion, [-6.0] * len(e.completion)), "") for e in examples]
    episodes = [Trajectory(turns[:3], scores[0]), Trajectory(turns[3:], scores[1])]
    figures = Policy(Trainer(optimizer), settings).update(3, [Group(Prompt("", ()), episodes)])
    assert 0 < figures["step_scale"] < 1 and 0 < figures["step_kl"] <= 0.02
    results["step_scale on every rank"] = model.ranks.total(torch.tensor(figures["step_scale"])) / int(size)
    results["update's step_kl"] = torch.tensor(figures["step_kl"])
    results |= {f"update's second gradient {name}": value for name, value in whole("exp_avg").items()}
    if rank == 0:
        save_file(results, folder / f"{job}.safetensors")


if __name__ == "__main__":
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for job in sys.argv[3:]:
        arguments = (sys.argv[1], Path(sys.argv[2]), job)
        torch.multiprocessing.start_processes(work, arguments, int(job.split(":")[0]), start_method="fork")
