"""Few rows on a GPU. The host learns nothing of the choices."""

from collections.abc import Callable

from torch import Tensor

from nibble.nvfp4.kernels import few_rows
from nibble.ops.experts import decoding_kernels as kernels
from nibble.ops.experts.reference import Mlp, activated, in_order_of_choices, published, squared_relu
from nibble.ops.linear.decoding import MOST_ROWS_TO_FUSE, can_fuse, fused, linear

MOST_CHOICES = 8192  # `kernels.sort` holds them all at once.
MOST_DENSE_ROWS = 512


def experts(
    mlp: Mlp,
    x_ND: Tensor,
    chosen_NK: Tensor | None,
    mixing_NK: Tensor | None,
    is_read: bool = True,
    of_many_rows: Callable[..., Tensor] = published,
) -> Tensor:
    choices = len(x_ND) if chosen_NK is None else chosen_NK.numel()
    if choices > min(max(MOST_ROWS_TO_FUSE * mlp.experts, MOST_DENSE_ROWS), MOST_CHOICES):
        return of_many_rows(mlp, x_ND, chosen_NK, mixing_NK)
    twins = () if mlp.gate is None else (mlp.gate, mlp.up)
    if chosen_NK is None or mixing_NK is None:
        if twins and can_fuse(twins, x_ND, len(x_ND)):
            inner_NF = fused(twins, x_ND, len(x_ND), activation=mlp.activation)
        else:
            inner_NF = activated(mlp, lambda projection: linear(projection, x_ND))
        y_ND = linear(mlp.down, inner_NF)
        return y_ND if mixing_NK is None else y_ND * mixing_NK
    order_P, ends_E, zeros_P = kernels.sort(chosen_NK, mlp.held)
    load = len(order_P) / mlp.experts
    if twins and can_fuse((*twins, mlp.down), x_ND, load):
        weight, lora = mlp.down.packed, mlp.down.published
        assert weight
        down = few_rows.Down(weight, few_rows.choose(load, weight), lora, mlp.biases.down, zeros_P)
        y_PD = fused(
            twins, x_ND, load, ends_E, order_P, chosen_NK.shape[1], mlp.activation, mlp.biases[:2], down
        )
    elif not twins and can_fuse((mlp.up,), x_ND, load):
        inner_PF = squared_relu(fused((mlp.up,), x_ND, load, ends_E, order_P, chosen_NK.shape[1]))
        if can_fuse((mlp.down,), inner_PF, load):
            y_PD = fused((mlp.down,), inner_PF, load, ends_E, order_P)
        else:
            y_PD = x_ND.new_empty(len(order_P), x_ND.shape[1])
            y_PD[order_P] = mlp.down.as_published(inner_PF, ends_E)
    else:
        y_PD = in_order_of_choices(mlp, x_ND, order_P, ends_E)
    return kernels.combine(y_PD, chosen_NK, mixing_NK, mlp.held)
