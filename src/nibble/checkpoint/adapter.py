"""LoRA adapters in PEFT's format."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open
from torch import Tensor

from nibble import migration
from nibble.checkpoint.conventions import Conventions
from nibble.checkpoint.expert_factors import (
    Factors,
    as_interleaved,
    fuse,
    parameters_of,
    projections_to_fuse,
    unfuse,
)
from nibble.checkpoint.folder import read_json, require_space
from nibble.checkpoint.names import EMBED_TOKENS, EXPERT, LM_HEAD, layer_of, natural_order
from nibble.checkpoint.peft_config import BESIDE_TEXT_MODEL, BESIDE_TEXT_MODEL_AND_HEAD, PeftConfig
from nibble.checkpoint.peft_factors import follow_config, fused_parameters
from nibble.checkpoint.spelling import BACKBONE, Spelling
from nibble.checkpoint.tables import split_copies
from nibble.checkpoint.tensor_file import EACH, Stored, read_header, read_stack, require_finite, write_file
from nibble.errors import Refusal
from nibble.system.files import atomic_path, write_json
from nibble.system.model_places import ADAPTER_CONFIG, require_adapter
from nibble.system.text import parse_json

CONFIG = ADAPTER_CONFIG
WEIGHTS = "adapter_model.safetensors"
# PEFT would load stacked keys with only a warning, and drop the experts. It does not open this name.
SHARED_OUTER_WEIGHTS = "adapter_shared_outer.safetensors"
FILES = (CONFIG, WEIGHTS, SHARED_OUTER_WEIGHTS)
FORMAT_VERSION = "1"

Consumer = Literal["peft", "sglang", "vllm"]

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_(?:embedding_(?=.$)|(?=.\.weight))([AB])(?:\.weight)?")
_STACKED = re.compile(r".*\.experts\.[^.]+")
_TEMPLATE_KEYS: dict[str, Any] = {"options": dict, "source": str | None, "allow_control_tokens": bool}
_OPTIONAL: dict[str, Any] = {"end_of_turn": int | None}
# SGLang renames these among an adapter's tensors, but not among its config's targets.
_IN_SGLANG = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"} | {
    f"in_proj_{part}": "in_proj_qkvz" for part in "qkvz"
}


@dataclass
class Adapter:
    """Adds alpha / rank * B @ A to the weight of each module in `factors`.

    A module has A [rank, in] and B [out, rank]. Routed experts are stacked under a name such as
    `model.layers.3.mlp.experts.gate_proj`, as A [experts, rank, in] and B [experts, out, rank]. A first axis
    of 1 on one of the two means that all experts share that factor ("shared outer"). The embedding's input is
    the vocabulary, so its update is the transpose of its weight.
    """

    rank: int
    alpha: float
    base: str
    factors: dict[str, tuple[Tensor, Tensor]] = field(repr=False)
    base_fingerprint: str | None = None
    """None in an adapter that another program made."""
    partial: bool = False
    """Whether it is meant to adapt a projection in some places only."""
    template: dict[str, Any] | None = None
    """The `Template.arguments` that it was trained with, where those are known."""
    spelling: Spelling = field(default_factory=Spelling)
    """That of its file. The names in `factors` are always nibble's."""
    copies: dict[str, Stored] = field(default_factory=dict, repr=False)
    """By module, the embedding or the head, which PEFT stores whole beside their factors."""
    is_halved: bool = False
    """Whether PEFT stored gate and up as one, and they were taken for its halves. Only the base can tell."""

    def on_base(self, spelling: Spelling) -> "Adapter":
        if not (self.is_halved and spelling.conventions.interleaved):
            return self
        return replace(self, factors=as_interleaved(self.factors), is_halved=False)

    def without_zeros(self) -> "Adapter":
        """A pair of zeros only fills a gap. It has no gradient, and so stays as it is."""
        factors = {module: (a, b) for module, (a, b) in self.factors.items() if a.any() or b.any()}
        return replace(self, factors=factors, partial=self.partial or len(factors) < len(self.factors))

    def require_base(self, fingerprint: Callable[[], str]) -> None:
        if self.base_fingerprint and self.base_fingerprint != fingerprint():
            raise Refusal(
                f"the adapter was made for another base, {self.base}: the shapes agree, but not the weights"
            )

    @property
    def shared_outer(self) -> bool:
        return any(a.ndim == 3 and len(a) != len(b) for a, b in self.factors.values())

    def expanded(self) -> "Adapter":
        """The same update with a pair for each expert. The copies are views and take no memory."""
        factors = dict(self.factors)
        for module, (a, b) in self.factors.items():
            if a.ndim == 3:
                experts = max(len(a), len(b))
                factors[module] = a.expand(experts, -1, -1), b.expand(experts, -1, -1)
        return replace(self, factors=factors)

    def one_by_one(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Two matrices for each module, whose B @ A has its weight's shape. Experts are numbered."""
        factors: dict[str, tuple[Tensor, Tensor]] = {}
        for module, (a, b) in self.expanded().factors.items():
            if a.ndim == 3:
                experts, _, projection = module.rpartition(".")
                factors |= {f"{experts}.{n}.{projection}": (a[n], b[n]) for n in range(len(a))}
            else:
                factors[module] = (b.T, a.T) if module == EMBED_TOKENS else (a, b)
        return factors


def save_adapter(
    folder: str | Path, adapter: Adapter, consumer: Consumer = "peft", is_own: bool = False
) -> None:
    """Replaces the adapter in `folder` in one step. Equal adapters give equal bytes.

    Other files there stay. A folder with nothing but those is refused, unless the caller says it `is_own`.
    The consumer matters only for experts that PEFT takes fused and not one by one, such as Granite's.
    It may be called from any thread.
    """
    folder = Path(folder).resolve()
    is_other = folder.is_dir() and not (is_own or (folder / CONFIG).exists()) and any(folder.iterdir())
    if folder.is_file() or is_other:
        raise Refusal(f"{folder} holds something other than an adapter, which saving would replace")
    _check(adapter, folder)
    metadata = {"base_fingerprint": adapter.base_fingerprint} if adapter.base_fingerprint else {}
    if adapter.template is not None:
        metadata["template"] = json.dumps(adapter.template, sort_keys=True)
    spelling, family = adapter.spelling, adapter.spelling.conventions
    may_fuse = consumer == "peft" or (consumer == "vllm" and spelling.is_fused_in_vllm)
    # PEFT brings a wrapped text model's keys to transformers' names, but not its head's.
    spelled = {
        m: m if (m, consumer) == (LM_HEAD, "peft") else spelling.in_adapter(m) for m in adapter.factors
    }
    adapter = replace(adapter, factors={spelled[m]: pair for m, pair in adapter.factors.items()})
    if adapter.shared_outer:
        factors, config = adapter.factors, _peft_config(adapter)
    elif may_fuse and (fused := projections_to_fuse(adapter.factors, family.fused)):
        factors, config = fuse(adapter.factors, family.interleaved), _fused_peft_config(adapter)
        metadata["fused_projections"] = " ".join(fused)
        if family.interleaved:
            metadata["gate_up"] = "interleaved"
    else:
        factors = {_numbered(m) if a.ndim == 3 else m: (a, b) for m, (a, b) in adapter.factors.items()}
        config = _peft_config(adapter)
    if consumer == "sglang":
        names = (name.rpartition(".") for name in config["target_modules"])
        config["target_modules"] = sorted({at + dot + _IN_SGLANG.get(leaf, leaf) for at, dot, leaf in names})
    if metadata or adapter.shared_outer:
        metadata["format_version"] = FORMAT_VERSION
    tensors = {
        _key(module, side): factor
        for module, pair in factors.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    require_space(folder, sum(tensor.numel() * tensor.itemsize for tensor in tensors.values()))
    name = SHARED_OUTER_WEIGHTS if adapter.shared_outer else WEIGHTS
    try:
        with atomic_path(folder, stale=FILES) as draft:
            draft.mkdir()
            write_json(draft / CONFIG, config)
            write_file(draft / name, tensors, **metadata)
    except OSError as error:  # It names a draft that is gone, or after a failed flush nothing.
        raise OSError(error.errno, error.strerror, str(folder / name)) from None


def read_adapter_config(folder: Path) -> dict[str, Any]:
    require_adapter(folder)
    return read_json(folder / CONFIG)


def load_adapter(folder: str | Path) -> Adapter:
    """Reads what `save_adapter` wrote, or a plain LoRA that PEFT wrote."""
    folder = Path(folder)
    config, file = PeftConfig(read_adapter_config(folder), folder / CONFIG), _weights_file(folder)
    if not file.exists() and (pickle := folder / "adapter_model.bin").exists():
        raise Refusal(f"{pickle} is a pickle, which can run code when loaded: convert it to safetensors")
    (header, copies), metadata = split_copies(read_header(file)), _read_metadata(file)
    if any(".in_proj_q." in key for key in header):
        raise Refusal(f"{folder} has its delta nets in SGLang's form; give the adapter that it was made from")
    stacks = fused_parameters({match[1] for key in header if (match := _KEY.fullmatch(key))}, config)
    factors, rank, alpha = _read_factors(file, header), config.rank(), config.alpha()
    interleaved = metadata.get("gate_up") == "interleaved"
    if fused := metadata.get("fused_projections", "").split():
        try:
            factors = unfuse(factors, rank, fused, interleaved)
        except RuntimeError:
            raise Refusal(f"the fused experts in {file} are not factors of LoRA rank {rank}") from None
    else:
        factors, rank, alpha = follow_config(factors, config)
    base, fingerprint = (
        str(config.values.get("base_model_name_or_path") or ""),
        metadata.get("base_fingerprint"),
    )
    spelling = Spelling.of(factors, Conventions(fused=bool(fused), interleaved=interleaved))
    factors, template = {spelling.own(m): pair for m, pair in factors.items()}, _template(metadata, file)
    adapter = Adapter(rank, alpha, base, factors, fingerprint, config.is_selective, template, spelling)
    adapter.copies = {spelling.own(module): stored for module, stored in copies.items()}
    adapter.is_halved = not fused and any(name.endswith(".gate_up_proj") for name in stacks.values())
    _check(adapter, file)
    return adapter


def trained_template(folder: Path) -> dict[str, Any] | None:
    """The `Template.arguments` that nibble trained an adapter with, from its header alone."""
    read_adapter_config(folder)
    if not (file := _weights_file(folder)).exists():
        return None  # Loading it will name what is wrong.
    metadata = _read_metadata(file)
    return _template(metadata, file) or migration.adapter_template(folder, metadata)


def is_trained_here(folder: Path) -> bool:
    """Whether nibble wrote all that a save into `folder` would replace."""
    try:
        config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else None
    except (Refusal, OSError):
        return False
    # PEFT writes every field of its config, and nibble does not.
    if config is not None and (config.get("peft_type") != "LORA" or "init_lora_weights" in config):
        return False
    for file in filter(Path.exists, (folder / WEIGHTS, folder / SHARED_OUTER_WEIGHTS)):
        try:
            if "base_fingerprint" not in _read_metadata(file):
                return False
        except (Refusal, OSError):  # Beside nibble's config, it is nibble's file and was damaged.
            return config is not None and file.is_file()
    return True


def adapted_modules(file: Path) -> set[str]:
    """Those that an adapter's file of weights changes, from its header alone."""
    modules = {key.rpartition(".lora_")[0] for key in split_copies(read_header(file))[0]}
    fused = _read_metadata(file).get("fused_projections", "").split()
    wrappers = fused_parameters(modules, PeftConfig(read_adapter_config(file.parent), file.with_name(CONFIG)))
    for parameter in wrappers.values():
        experts, _, kind = parameter.rpartition(".")
        projections = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        modules |= {f"{experts}.{name}" for name in projections if name in fused or not fused}
    modules = {module.removeprefix("base_model.model.") for module in modules - wrappers.keys()}
    return set(map(Spelling.of(modules).own, modules))


def loaded_rank(file: Path) -> int:
    """The rank that `load_adapter` gives at most, from the config and the header."""
    config = PeftConfig(read_adapter_config(file.parent), file.with_name(CONFIG))
    patterns = {} if "fused_projections" in _read_metadata(file) else config.values.get("rank_pattern") or {}
    return max([config.rank(), *patterns.values()])


def _key(module: str, side: str) -> str:
    factor = f"embedding_{side}" if module.endswith((".embed_tokens", ".embeddings")) else f"{side}.weight"
    return f"base_model.model.{module}.lora_{factor}"


def _numbered(stack: str) -> str:
    experts, _, projection = stack.rpartition(".")
    return f"{experts}.{EACH}.{projection}"


def _weights_file(folder: Path) -> Path:
    return folder / (SHARED_OUTER_WEIGHTS if (folder / SHARED_OUTER_WEIGHTS).exists() else WEIGHTS)


def _template(metadata: dict[str, str], file: Path) -> dict[str, Any] | None:
    if "template" not in metadata:
        return None
    stored = parse_json(metadata["template"], f"the template settings in {file}")
    kinds = _TEMPLATE_KEYS | _OPTIONAL
    if (
        not isinstance(stored, dict)
        or not _TEMPLATE_KEYS.keys() <= stored.keys() <= kinds.keys()
        or not all(isinstance(value, kinds[key]) for key, value in stored.items())
    ):
        raise Refusal(f"the template settings in {file} are damaged")
    return stored


def _read_metadata(file: Path) -> dict[str, str]:
    try:
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
    except SafetensorError:
        raise Refusal(f"{file} has a damaged header") from None
    is_own = file.name == SHARED_OUTER_WEIGHTS or metadata.keys() & {"base_fingerprint", "fused_projections"}
    if is_own and (version := metadata.get("format_version")) != FORMAT_VERSION:
        raise Refusal(f"{file} has format version {version}; this nibble reads {FORMAT_VERSION}")
    return metadata


def _read_factors(file: Path, header: dict[str, Stored]) -> Factors:
    found: dict[str, dict[tuple[str, int | None], Stored]] = {}  # By module, then by side and expert.
    for key, stored in header.items():
        match = _KEY.fullmatch(key)
        if not match:
            raise Refusal(f"{key} in {file} is not a LoRA factor")
        expert = EXPERT.fullmatch(match[1])
        module = f"{expert['experts']}.{expert['projection']}" if expert else match[1]
        found.setdefault(module, {})[match[2], int(expert["number"]) if expert else None] = stored

    def factor(module: str, side: str) -> Tensor:
        parts = found[module]
        numbers = {number for _, number in parts}
        if numbers == {None} and (side, None) in parts:
            return parts[side, None].read()
        for number in range(len(numbers)):
            if (side, number) not in parts:
                whose = "" if numbers == {None} else f"expert {number} of "
                raise Refusal(f"lora_{side} of {whose}{module} is missing from {file}")
            if parts[side, number].shape != parts[side, 0].shape:
                raise Refusal(f"{parts[side, number].name} in {file} differs in shape from expert 0's")
        return read_stack([parts[side, number] for number in range(len(numbers))])

    return {module: (factor(module, "A"), factor(module, "B")) for module in sorted(found, key=natural_order)}


def _check(adapter: Adapter, where: Path) -> None:
    if not adapter.factors:
        raise Refusal(f"the adapter in {where} has no factors")
    for module, (a, b) in adapter.factors.items():
        axes = 3 if _STACKED.fullmatch(module) else 2
        fits = a.ndim == b.ndim == axes and a.shape[-2] == b.shape[-1] == adapter.rank
        if not fits or (axes == 3 and len(a) != len(b) and min(len(a), len(b)) != 1):
            shapes = f"A {list(a.shape)} and B {list(b.shape)}"
            raise Refusal(
                f"{module} in {where} has {shapes}, which are not factors of LoRA rank {adapter.rank}"
            )
        require_finite(a, f"{module}.lora_A", where)
        require_finite(b, f"{module}.lora_B", where)


def _peft_config(adapter: Adapter) -> dict[str, Any]:
    # A bare `gate_proj` selects routed and shared experts alike. If only one kind is adapted, PEFT would
    # miss the keys of the other, so the names then include their parents.
    routed = any(a.ndim == 3 for a, _ in adapter.factors.values())
    shared = any(".shared_expert" in module for module in adapter.factors)
    depth = 1 if routed == shared else 2
    layers = sorted({layer for module in adapter.factors if (layer := layer_of(module)) is not None})
    selection: dict[str, Any] = {"layers_to_transform": layers} if adapter.partial and layers else {}
    if adapter.spelling.is_wrapped:
        has_head = LM_HEAD in adapter.factors
        selection["exclude_modules"] = BESIDE_TEXT_MODEL_AND_HEAD if has_head else BESIDE_TEXT_MODEL
    elif excluded := adapter.spelling.conventions.peft_excludes:
        selection["exclude_modules"] = excluded
    # Beside a list of layers, PEFT finds what lies outside them only by its whole name.
    whole = {m for m in adapter.factors if layer_of(m) is None and "layers_to_transform" in selection}
    if f"{BACKBONE}.embeddings" in adapter.factors:  # PEFT renames this trunk in keys, but not in targets.
        whole.add("model.embeddings")
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base or None,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(whole | {_last_names(m, depth) for m in adapter.factors.keys() - whole}),
    } | selection


def _last_names(module: str, count: int) -> str:
    """transformers gives the decays of Kimi's delta attention a parent that no checkpoint names."""
    return ".".join(module.split(".")[-1 if module.endswith((".f_a_proj", ".f_b_proj")) else -count :])


def _fused_peft_config(adapter: Adapter) -> dict[str, Any]:
    plain = {module: pair for module, pair in adapter.factors.items() if pair[0].ndim == 2}
    config = _peft_config(replace(adapter, factors=plain))
    stacks = sorted({module.rpartition(".")[0] for module in adapter.factors.keys() - plain.keys()})
    # PEFT renames this trunk among an adapter's keys, but not in its config.
    names, stacks = parameters_of(stacks[0]), [stack.removeprefix(f"{BACKBONE}.") for stack in stacks]
    if not (adapter.partial or adapter.spelling.is_wrapped):
        stacks = ["experts"]
    config["target_parameters"] = [f"{stack}.{name}" for stack in stacks for name in names]
    if "gate_up_proj" not in names:
        return config
    return config | {
        "rank_pattern": {"gate_up_proj": 2 * config["r"]},
        "alpha_pattern": {"gate_up_proj": 2 * config["lora_alpha"]},
    }
