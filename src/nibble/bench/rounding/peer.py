"""ModelOpt's GPTQ recipe for NVFP4 weights, on the text that nibble calibrates on.

Its statistics, scales and updates are its own. Its rounding is a CUDA kernel, which it calls on the whole
matrix for every column. In its place stands its own CPU arithmetic, on the one column that is then read.
"""

from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.checkpoint.convert import plan_packing
from nibble.checkpoint.names import module_of
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.nvfp4 import BLOCK
from nibble.quantization.calibration import Calibrator
from nibble.quantization.settings import RoundingSettings
from nibble.system.extras import install_command

STATIC_NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: BLOCK, "type": "static", "scale_bits": (4, 3)}}


@torch.no_grad()
def round_with_modelopt(model: Any, source: Path, scratch: Path, settings: RoundingSettings) -> str:
    """Overwrites the weights of a dense transformers model with their rounded values. Gives the version."""
    try:
        import modelopt
        import modelopt.torch.quantization as mtq
        from modelopt.torch.quantization.qtensor import NVFP4QTensor
        from modelopt.torch.quantization.utils import calib_utils
    except ImportError:
        raise Refusal(f"--peer compares with ModelOpt: run `{install_command('nvidia-modelopt')}`") from None
    plan = plan_packing(source, scratch / "unwritten", "modelopt", None)
    if (architecture := read_architecture(plan.source.config)).experts:
        raise Refusal("--peer takes a dense model")
    text = Calibrator(plan, architecture, settings).choose_text().calibration
    update = calib_utils.gptq_blockwise_update

    def update_by_column(weight: Tensor, inverse: Tensor, span: int, quantizer: Any) -> None:
        blocks, whole = NVFP4QTensor.get_weights_scaling_factor_from_quantizer(quantizer, weight)
        scales, columns = blocks.float() * whole, count()

        def round_next(matrix: Tensor) -> Tensor:
            scale = scales[:, (column := next(columns)) // BLOCK]
            codes = NVFP4QTensor._cast_fp4(matrix[:, column] / scale)
            return (NVFP4QTensor.get_e2m1_values(codes.device)[codes.long()] * scale)[:, None].expand_as(
                matrix
            )

        update(weight, inverse, span, round_next)

    def run(model: Any) -> None:
        for length in {len(tokens) for tokens in text}:
            for batch in torch.tensor([tokens for tokens in text if len(tokens) == length]).split(16):
                model.base_model(batch, use_cache=False)

    chosen = [
        {"quantizer_name": f"{module_of(n)}.weight_quantizer", "cfg": STATIC_NVFP4} for n in plan.packed
    ]
    recipe = {
        "quant_cfg": [{"quantizer_name": "*", "enable": False}, *chosen],
        "algorithm": {"method": "gptq"},
    }
    calib_utils.gptq_blockwise_update = update_by_column
    try:
        mtq.quantize(model, recipe, run)
    finally:
        calib_utils.gptq_blockwise_update = update
    mtq.disable_quantizer(model, "*")
    return str(modelopt.__version__)
