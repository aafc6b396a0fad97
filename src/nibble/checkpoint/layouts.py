"""The ways to store NVFP4 and MXFP4, and how a folder's config declares each."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from nibble.checkpoint.folder import CONFIG, MODELOPT_CONFIG, read_json, text_config_of
from nibble.errors import Refusal
from nibble.nvfp4 import BLOCK
from nibble.nvfp4.mxfp4 import MX_BLOCK


@dataclass(frozen=True)
class Layout:
    """The names of a packed module's tensors. Both layouts call the block scales `weight_scale`."""

    name: str
    codes: str
    tensor_scale: str
    activation_scale: str
    divides: bool  # The tensor scale and the activation scale are stored as reciprocals.


MODELOPT = Layout("modelopt", "weight", "weight_scale_2", "input_scale", divides=False)
COMPRESSED_TENSORS = Layout(
    "compressed-tensors", "weight_packed", "weight_global_scale", "input_global_scale", divides=True
)
LAYOUTS = {layout.name: layout for layout in (MODELOPT, COMPRESSED_TENSORS)}
"""Those of NVFP4, which nibble also writes."""
MXFP4 = Layout("mxfp4", "weight", "", "", divides=False)
"""Any MXFP4 but that of compressed-tensors."""

_MODELOPT_ALGORITHMS = {"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN", "NONE"}
_MODELOPT_ALGORITHMS |= {"FP8_BLOCK_SCALES"}
_FOUR_BITS = (("float", 4, BLOCK), ("float", 4, MX_BLOCK))
_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


@dataclass(frozen=True)
class Declaration:
    """What a folder's config says about its weights."""

    method: str | None = None  # modelopt, compressed-tensors, mxfp4 or fp8
    unpacked: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()  # If there are any, the modules that match none are unpacked too.
    fp4_activations: bool = False
    fp8_cache: bool = False
    fp8_block: tuple[int, int] = (128, 128)
    fp4: tuple[str, ...] = field(default=(), repr=False)  # The targets that are in four bits, and not FP8.
    fp8: bool = field(default=False, repr=False)  # Whether any weights are FP8.
    fp8_targets: tuple[str, ...] = field(default=(), repr=False)  # They may overlap with `fp4`.

    def packs(self, module: str) -> bool:
        matches = (is_fp4 for pattern, is_fp4 in self._ranked if pattern.match(module))
        return not self.leaves_unpacked(module) and next(matches, False)

    def leaves_unpacked(self, module: str) -> bool:
        listed, targeted = self._patterns
        return any(p.match(module) for p in listed) or not any(p.match(module) for p in targeted)

    @cached_property
    def _patterns(self) -> tuple[list[re.Pattern[str]], list[re.Pattern[str]]]:
        return self._compile(self.unpacked), self._compile(self.targets or ("re:",))

    @cached_property
    def _ranked(self) -> list[tuple[re.Pattern[str], bool]]:
        """As in compressed-tensors, a name counts first, then patterns by the alphabet, and then a class."""
        order = sorted({*self.fp4, *self.fp8_targets}, key=lambda t: (t == "re:", "re:" in t, t))
        runs = groupby(order, set(self.fp4).__contains__)
        return [(pattern, is_fp4) for is_fp4, run in runs for pattern in self._compile(tuple(run))]

    def _compile(self, entries: tuple[str, ...]) -> list[re.Pattern[str]]:
        # A plain name may leave out the start of the path. It covers the modules below it, except in
        # compressed-tensors, whose writers list the parents of packed modules.
        below = "" if self.method == COMPRESSED_TENSORS.name else r"(\..*)?"
        plain = [re.escape(e) for e in entries if not e.startswith("re:") and not set(e) & set("*?[")]
        patterns = [re.compile(rf"(.*\.)?({'|'.join(plain)}){below}$")] if plain else []
        patterns += [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        globs = [translate(e) for e in entries if not e.startswith("re:") and set(e) & set("*?[")]
        return patterns + ([re.compile("|".join(globs))] if globs else [])


def read_declaration(folder: Path, config: dict[str, Any]) -> Declaration:
    """Refuses every quantization that is not NVFP4, MXFP4 or FP8, wherever it is declared."""
    found = []
    keys = ("quantization_config", "compression_config")
    if stated := next(filter(None, (c.get(k) for c in (config, text_config_of(config)) for k in keys)), None):
        found.append((folder / CONFIG, stated))
    if (folder / MODELOPT_CONFIG).exists():
        found.append((folder / MODELOPT_CONFIG, read_json(folder / MODELOPT_CONFIG)))
    declarations = []
    for file, stated in found:
        try:
            declarations.append(
                _parse(
                    file,
                    {"expert_dtype": config.get("expert_dtype"), **stated, **stated.get("quantization", {})},
                )
            )
            declarations[-1].leaves_unpacked("")  # A bad pattern should fail here, where its file is known.
        except (AttributeError, TypeError, ValueError, OverflowError, re.error) as error:
            raise Refusal(f"{file} has a quantization config that cannot be read: {error}") from None
    return declarations[0] if declarations else Declaration()


def declare(
    layout: Layout, packed: Collection[str], unpacked: Iterable[str], fp4_activations: bool, fp8_cache: bool
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The `quantization_config` for config.json, and the content of ModelOpt's own file if it has one."""
    fp4 = {"num_bits": 4, "type": "float", "group_size": BLOCK, "dynamic": False}
    ignore = list(dict.fromkeys(_unpacked_list(layout, packed, unpacked)))
    group: dict[str, Any]
    if layout is COMPRESSED_TENSORS:
        fp4 |= {"strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}
        group = {"targets": ["Linear"], "weights": fp4, "format": "nvfp4-pack-quantized"}
        group["input_activations"] = fp4 | {"dynamic": "local"} if fp4_activations else None
        return {
            "quant_method": layout.name,
            "format": group["format"],
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "kv_cache_scheme": _FP8_CACHE | {"strategy": "tensor", "symmetric": True} if fp8_cache else None,
            "ignore": ignore,
        }, None
    group = {"targets": ["Linear"], "weights": fp4} | ({"input_activations": fp4} if fp4_activations else {})
    shared = {"quant_algo": "NVFP4" if fp4_activations else "W4A16_NVFP4", "group_size": BLOCK}
    in_config: dict[str, Any] = {
        "quant_method": layout.name,
        **shared,
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
    in_file = {**shared, "kv_cache_quant_algo": "FP8" if fp8_cache else None, "exclude_modules": ignore}
    if fp8_cache:
        in_config["kv_cache_scheme"] = _FP8_CACHE
    return in_config, {"producer": {"name": "nibble"}, "quantization": in_file}


def _unpacked_list(layout: Layout, packed: Collection[str], unpacked: Iterable[str]) -> Iterator[str]:
    """Names the largest parts of the model that hold nothing packed.

    That keeps the list short, and covers the names that a server gives to modules that it fuses.
    """

    def lineage(module: str) -> list[str]:
        parts = module.split(".")
        return [".".join(parts[: n + 1]) for n in range(len(parts))]

    mixed = {ancestor for module in packed for ancestor in lineage(module)}
    for module in unpacked:
        part = next((ancestor for ancestor in lineage(module) if ancestor not in mixed), module)
        if part == module:
            yield module
        elif layout is COMPRESSED_TENSORS:
            yield rf"re:{re.escape(part)}\..*"
        elif part.rpartition(".")[2].isdigit():  # vLLM would find `layers.1` within `layers.10`.
            yield f"{part}.*"
        else:
            yield from (part, f"{part}.*")


def _parse(file: Path, stated: dict[str, Any]) -> Declaration:
    def foreign(kind: str) -> Refusal:
        return Refusal(f"{file} declares {kind}; nibble reads NVFP4, MXFP4, FP8 and unquantized weights")

    method = str(
        stated.get("quant_method") or ("modelopt" if "quant_algo" in stated else "no method")
    ).lower()
    lists = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
    unpacked = tuple(entry for key in lists for entry in stated.get(key) or ())
    cache = stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo")
    fp8_cache = cache.get("num_bits") == 8 if isinstance(cache, dict) else cache == "FP8"
    groups = list((stated.get("config_groups") or {}).values())
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    height, width = map(int, next(filter(None, [stated.get("weight_block_size"), *blocks, (128, 128)])))
    if min(height, width) < 1:
        raise ValueError(f"blocks of {height} x {width}")
    targets: tuple[str, ...] = ()
    fp4: list[str] = []
    eight: list[str] = []
    fp4_activations, fp8 = False, method == "fp8"

    # NVIDIA's copies of DeepSeek-V4 keep the method of their source.
    if method.startswith("modelopt") or (fp8 and stated.get("quantized_layers")):
        method = MODELOPT.name
        layers = stated.get("quantized_layers") or {}
        targets = tuple(layers)
        for target, entry in layers.items() or [("re:", stated)]:
            algorithm = str(entry.get("quant_algo", "NVFP4")).upper()
            if algorithm not in _MODELOPT_ALGORITHMS:
                raise foreign(f"ModelOpt's {algorithm}")
            if "NVFP4" in algorithm and (entry.get("group_size") or BLOCK) != BLOCK:
                raise foreign(f"blocks of {entry['group_size']}, not {BLOCK}")
            fp4 += [target] * ("NVFP4" in algorithm)
            fp4_activations |= algorithm == "NVFP4"
            fp8 |= "FP8" in algorithm
    elif method == COMPRESSED_TENSORS.name:
        if stated.get("transform_config") or (stated.get("sparsity_config") or {}).get("format") not in (
            None,
            "dense",
        ):
            raise foreign("rotated or sparse weights")
        for group in groups:
            weights = group.get("weights") or {}
            kind, bits, size = weights.get("type"), weights.get("num_bits"), weights.get("group_size")
            if weights and (kind, bits) != ("float", 8) and (kind, bits, size) not in _FOUR_BITS:
                raise foreign(f"{kind}{bits} weights" + f" in blocks of {size}" * bool(size))
            named = ["re:" if t[:1].isupper() else t for t in group.get("targets") or ["re:"]]
            fp4 += named * (bits == 4)
            eight += named * (bits == 8)
            # MXFP4's activations have no stored scale.
            fp4_activations |= (
                size != MX_BLOCK and (group.get("input_activations") or {}).get("num_bits") == 4
            )
            fp8 |= bits == 8
        targets = tuple(target for group in groups for target in group.get("targets") or ())
        if any(target[:1].isupper() for target in targets):  # A class, such as Linear.
            targets = ()
    elif method == MXFP4.name or (fp8 and stated.get("expert_dtype") == "fp4"):
        fp4 = [r"re:.*\.experts\."]
    elif method != "fp8":
        raise foreign(method.upper())
    return Declaration(
        method, unpacked, targets, fp4_activations, fp8_cache, (height, width), tuple(fp4), fp8, tuple(eight)
    )
