"""The settings of `nibble dpo`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from nibble.train.settings import LARGEST, BatchSettings


class DpoSettings(BatchSettings):
    lr: PositiveFloat = 1e-5
    beta: Annotated[float, Field(gt=0, le=LARGEST)] = 0.1
    """The scale of the implicit reward. A higher one keeps the model nearer to where it began."""
    loss_type: Literal["sigmoid", "ipo", "sigmoid_norm"] = "sigmoid"
    """`sigmoid` is DPO's own. `sigmoid_norm` divides each answer's log-ratio by its length, and so does
    `ipo`, whose loss is a square."""
    sft_weight: Annotated[float, Field(ge=0, le=LARGEST)] = 0.0
    """The weight of SFT's loss on the chosen answers, which is added."""
