"""Rehearses as for an H100, with none present, and prints JSON. No kernel is ever launched.

usage: rehearse.py SHAPE   which kernels of real passes and samples the rehearsal did not note
       rehearse.py         who compiles a few small kernels
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from nibble.data.template import Example
from nibble.memory.setup import SHAPES
from nibble.model.families import cut, read_architecture
from nibble.model.language_model import LanguageModel
from nibble.model.loading.random_weights import RandomWeights
from nibble.model.settings import ModelSettings
from nibble.nvfp4 import gpus, quantize
from nibble.nvfp4.kernels import ahead, codec, dispatch, schedule
from nibble.ops.attend.sizes import BLOCK
from nibble.ops.choose import Kernels
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.train import compiling
from nibble.train.batches import micro_batches
from nibble.train.settings import RlSettings

ON_TRITON = ModelSettings(dtype="bf16", backend="triton")
NARROW = {"hidden_size": 128, "moe_intermediate_size": 128, "vocab_size": 1024, "num_attention_heads": 4}


def pretend(function, stand_in):
    """In each module that has imported it."""
    for module in [module for name, module in sys.modules.items() if name.startswith("nibble.")]:
        if vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, stand_in)


def missed(shape):
    config = cut(json.loads((SHAPES / shape / "config.json").read_text()), 6)
    architecture = read_architecture(config | NARROW | {"num_key_value_heads": 2})
    settings = RlSettings.parse({"micro_batch_tokens": 4096, "groups": 4, "group_size": 8})
    weights, lora = RandomWeights(architecture, pack="experts"), architecture.complete_lora(settings.lora)
    products = torch.library.Library("aten", "IMPL")  # A CPU takes minutes over them in bf16.
    compiling._can_rehearse, ahead._Queue.start = lambda _: True, lambda *_: None
    build, found = partial(LanguageModel, weights, architecture, ON_TRITON, lora), {}

    def rehearse(model):
        model.kernels, BLOCK["cpu"] = Kernels(model.kernels.needs._replace(device="cuda")), BLOCK["cuda"]
        template, found["layers"] = SimpleNamespace(known_tokens=1000), len(model.blocks)
        found["errors"] = compiling.compile_ahead(settings, template, 512, True, None, model)

    products.impl("mm", lambda a, b: a.new_zeros(len(a), b.shape[1]), "CPU")
    before, model = build().state_dict(), build(rehearse=rehearse)
    is_same = all(value.equal(before.pop(name)) for name, value in model.state_dict().items())
    is_same &= not before and all(each.grad is None for each in model.parameters())
    jobs, chance = {}, torch.Generator().manual_seed(0)

    def text(length):
        return torch.randint(1000, (length,), generator=chance).tolist()

    with ahead._rehearsing(jobs):
        for count, prompt, answer in ((1, 5, 9), (3, 20, 101), (2, 200, 150), (7, 99, 300), (13, 250, 61)):
            routes = np.zeros((prompt + answer - 1, architecture.layers, architecture.experts.topk), np.uint8)
            examples = [Example(text(prompt), text(answer), routes) for _ in range(count)]
            for batch in micro_batches(model, examples, 4096):
                batch.score().logprobs.sum().backward()
        prompts, sampling = [text(250) for _ in range(4)], Sampling(3, frozenset(), known_tokens=1000)
        EmbeddedSampler(model).sample(prompts, 8, sampling, seed=0)
    names = [source.name for key, (source, _) in jobs.items() if key not in ahead._queued]
    return found | {"is_same": is_same, "noted": len(ahead._queued), "used": len(jobs), "missed": names}


def compilers():
    """The worker for fp16 dies, and the rehearsal ends in an error."""
    log, parent = Path(os.environ["TRITON_CACHE_DIR"], "log"), os.getpid()

    def heard(src, cache_hit, **_):
        if not cache_hit:
            with log.open("a") as file:
                file.write(json.dumps([src.signature["out"], os.getpid() == parent]) + "\n")

    def make_ir(source, *arguments, make=triton.compiler.ASTSource.make_ir):
        if os.getpid() != parent and source.signature["out"] == "*fp16":
            os._exit(1)
        return make(source, *arguments)

    def launch():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            codec.dequantize(packed, dtype)

    packed, triton.knobs.compilation.listener = quantize(torch.ones(16, 32)), heard
    triton.compiler.ASTSource.make_ir = make_ir
    errors = ahead.compile_for([lambda: (launch(), 1 / 0)])
    early = len(launched)
    [queue] = {queue for queue, _ in ahead._queued.values()}
    deadline = time.monotonic() + 60
    while not all(queue._is_taken[:]) and time.monotonic() < deadline:
        time.sleep(0.01)
    launch()
    by_parent = dict(map(json.loads, log.read_text().splitlines()))
    return {"errors": len(errors), "launches": [early, len(launched)], "by_parent": by_parent}


if __name__ == "__main__":
    pretend(gpus.capability, lambda _: (9, 0))
    pretend(gpus.runs_triton, lambda _: True)
    pretend(schedule.multiprocessors, lambda _: 132)
    pretend(dispatch.runs_hopper_kernel, lambda _: True)
    torch.cuda.set_device, ahead._most_workers, launched = lambda _: None, lambda: 2, []
    gpu = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 227 * 1024})
    gpu.load_binary = lambda *_: (1, 1, 0, 0, 1024)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, utils=gpu)
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    driver.launcher_cls = lambda *_: lambda *arguments: launched.append(arguments)
    triton.runtime.driver.set_active(driver)
    print(json.dumps(missed(sys.argv[1]) if sys.argv[1:] else compilers()))
