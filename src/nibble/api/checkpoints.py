"""`nibble.quantize` and `nibble.export`."""

from pathlib import Path
from typing import Any, Literal

from nibble.api.places import Place, as_name, as_path
from nibble.errors import Refusal
from nibble.quantization.settings import MergeMethod, Method, RoundingSettings


def quantize(
    source: Place,
    target: Place,
    *,
    format: Literal["modelopt", "compressed-tensors"] = "modelopt",
    pack: Literal["experts", "all"] | None = None,
    rounding: Method = "nearest",
    calibration: Place | None = None,
    **settings: Any,
) -> Path:
    """Writes an NVFP4 copy of a model, and returns its folder."""
    from nibble.quantization import jobs

    _require_one_of("format", format, ("modelopt", "compressed-tensors"))
    _require_one_of("pack", pack, ("experts", "all", None))
    how = _rounding(rounding, calibration, settings)
    jobs.quantize(as_name("source", source), folder := as_path("target", target), format, pack, how)
    return folder


def export(
    base: Place,
    adapter: Place,
    out: Place,
    *,
    consumer: Literal["peft", "sglang"] = "peft",
    merge: Literal["bf16", "nvfp4"] | None = None,
    rounding: MergeMethod | None = None,
    calibration: Place | None = None,
    **settings: Any,
) -> Path:
    """Writes an adapter as PEFT or SGLang loads it, or with `merge` a whole model, and returns its folder."""
    from nibble.checkpoint.export import export_adapter
    from nibble.quantization import jobs

    _require_one_of("consumer", consumer, ("peft", "sglang"))
    _require_one_of("merge", merge, ("bf16", "nvfp4", None))
    places = as_name("base", base), as_path("adapter", adapter), as_path("out", out)
    how = _rounding(rounding, calibration, settings)
    if merge and consumer != "peft":
        raise Refusal("consumer is for an adapter and merge for a whole model: give one of them")
    if merge:
        jobs.merge(*places, merge, how)
    elif how.chosen:
        raise Refusal(f"{how.chosen} is for merge='nvfp4'; an adapter is written as it is")
    else:
        export_adapter(*places, consumer)
    return places[2]


def _rounding(
    rounding: MergeMethod | None, calibration: Place | None, others: dict[str, Any]
) -> RoundingSettings:
    file = None if calibration is None else as_path("calibration", calibration)
    return RoundingSettings.parse(others | {"rounding": rounding, "calibration": file})


def _require_one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise Refusal(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
