"""GRPO as a loop of your own, on the RL guide's task: python run.py MODEL [ADAPTER]"""

import random
import sys
from functools import partial
from itertools import permutations

import torch

import nibble

TRIPLES = list(permutations(["cat", "dog", "fox", "cow", "pig", "hen", "owl", "bee"], 3))


def loss(samples, advantages, logprobs):
    answers = [each[-len(sample.tokens) :].mean() for each, sample in zip(logprobs, samples, strict=True)]
    return -(advantages * torch.stack(answers)).mean()  # With one update a batch, the ratio is 1.


def train(model, steps=10, prompts=2, lr=1e-4):
    for step in range(steps):
        triples = random.Random(step).sample(TRIPLES, prompts)
        groups = model.sample(["Pick one: " + ", ".join(three) for three in triples], 8, max_tokens=4)
        said = [[sample.text.strip() for sample in group] for group in groups]
        rewards = torch.tensor([[text == triples[n][-1] for text in said[n]] for n in range(prompts)]).float()
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        samples = [sample for group in groups for sample in group]
        sequences = [sample.prompt_tokens + sample.tokens for sample in samples]
        model.forward_backward(sequences, partial(loss, samples, advantages.flatten()))
        model.optim_step(lr=lr)
        yield rewards.mean().item()


if __name__ == "__main__":
    with nibble.load(*sys.argv[1:]) as model:
        for reward in train(model):
            print(f"reward {reward:.2f}")
        print("Wrote", model.save("grpo"))
