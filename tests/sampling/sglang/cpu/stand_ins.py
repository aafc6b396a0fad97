"""What SGLang 1.0.1 lacks to serve an NVFP4 GLM with expert LoRA on a CPU. See docs/reference/sglang.md."""

import os
from pathlib import Path

STAND_INS = {}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def patches(module_name):
    return lambda function: STAND_INS.setdefault(module_name, function)


def swap(owner, **replacements):
    """Fails when SGLang has renamed something, where a plain assignment would do nothing."""
    for name, replacement in replacements.items():
        getattr(owner, name)
        setattr(owner, name, replacement)


@patches("sglang.srt.environ")
def only_glm(module):
    """Importing every other model would take longer than the rest of the start."""
    models = {file.stem for file in Path(module.__file__).with_name("models").glob("*.py")}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(models - {"glm4_moe"})


@patches("sglang.srt.layers.rotary_embedding.factory")
def plain_rotary_embedding(module):
    """The CPU's own factory knows only YaRN."""
    swap(module, get_rope_cpu=lambda *arguments: module.get_rope(*arguments[:-1]))


@patches("sglang.srt.configs.model_config")
def dense_attention(module):
    """Sparse attention has only GPU kernels. Up to `index_topk` tokens, dense attention is the same."""
    swap(module, is_deepseek_dsa=lambda config: False)


@patches("sglang.srt.models.deepseek_common.attention_backend_handler")
def absorbed_attention(module):
    """The other form of MLA, which prefill would choose, gives wrong values with this back end."""
    module.AttentionBackendRegistry.register("torch_native", lambda *_: module.AttnForwardMethod.MLA)


@patches("sglang.srt.lora.backend.torch_backend")
def unpinned_memory(module):
    import torch

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    swap(torch, tensor=unpinned(torch.tensor), zeros=unpinned(torch.zeros))
    swap(torch.Tensor, pin_memory=lambda tensor: tensor)


@patches("sglang.srt.mem_cache.pool_host.common")
def unpinned_record_of_routes(module):
    swap(module, _cuda_host_register=lambda *_: None)


@patches("sglang.kernels.ops.sampling.murmur_hash")
def seeded_noise(module):
    """Like the kernel, a function of seed, position and token alone. Its values differ."""
    import numpy as np
    import torch

    def noise(seeds, positions, tokens):
        rows = [
            np.random.default_rng([seed, position]).integers(2**32, size=len(tokens))
            for seed, position in zip(seeds.tolist(), positions.tolist(), strict=True)
        ]
        return torch.from_numpy(np.stack(rows))

    swap(module, murmur_hash32=noise)


@patches("sglang.srt.layers.quantization.modelopt_quant")
def dequantized_experts(module):
    """SGLang's loader fills the packed tensors. They are then unpacked, in place of Marlin's repacking."""
    import torch

    def unpack(codes, block_scales, tensor_scales):
        values = torch.tensor([*E2M1, *(-value for value in E2M1)])
        nibbles = torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()
        return values[nibbles] * block_scales.float().repeat_interleave(16, -1) * tensor_scales[:, None, None]

    def unpack_layer(method, layer):
        # Marlin applies the gate's tensor scale to the up projection too.
        layer.gate_up = unpack(layer.w13_weight, layer.w13_weight_scale, layer.w13_weight_scale_2[:, 0])
        layer.down = unpack(layer.w2_weight, layer.w2_weight_scale, layer.w2_weight_scale_2)

    def no_runner(method, layer, config):
        method.moe_runner_config, method.runner = config, None

    swap(module, swizzle_blockscale=lambda scales: scales)
    swap(
        module.ModelOptNvFp4FusedMoEMethod,
        process_weights_after_loading=unpack_layer,
        create_moe_runner=no_runner,
        get_marlin_quant_info=lambda method, layer: None,
    )


@patches("sglang.srt.lora.layers")
def experts_in_torch(module):
    """The experts and their LoRA, read from the buffers that SGLang filled. It has scaled each B."""
    import torch
    from sglang.srt.layers.moe.moe_runner.runner import MoeRunner

    def forward(wrapper, x_TD, chosen, lora, **_):
        layer, y_TD = wrapper.base_layer, torch.zeros(x_TD.shape)
        for slot in lora.token_lora_mapping.unique().tolist():  # -1 is the base.
            rank = int(lora.lora_ranks[slot]) if slot >= 0 else 0
            gate_up, down = layer.gate_up, layer.down
            if rank:
                gate_a, up_a = lora.gate_up_lora_a_weights[slot, :, : 2 * rank].float().chunk(2, 1)
                gate_b, up_b = lora.gate_up_lora_b_weights[slot, :, :, :rank].float().chunk(2, 1)
                down_a = lora.down_lora_a_weights[slot, :, :rank].float()
                down_b = lora.down_lora_b_weights[slot, :, :, :rank].float()
                gate_up, down = gate_up + torch.cat((gate_b @ gate_a, up_b @ up_a), 1), down + down_b @ down_a
            rows = lora.token_lora_mapping == slot
            gate_ETF, up_ETF = (x_TD[rows].float() @ gate_up.mT).chunk(2, -1)
            every_ETD = (torch.nn.functional.silu(gate_ETF) * up_ETF) @ down.mT
            mixing_TE = torch.zeros(every_ETD.shape[1], len(down))
            mixing_TE.scatter_(1, chosen.topk_ids[rows].long(), chosen.topk_weights[rows].float())
            y_TD[rows] = torch.einsum("etd,te->td", every_ETD, mixing_TE)
        return y_TD.to(x_TD.dtype)

    swap(MoeRunner, __init__=lambda *_, **__: None)
    swap(module.FusedMoEWithLoRA, _forward_with_lora=forward)
