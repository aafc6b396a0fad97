"""The model that the trainer trains and the engine samples from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nibble.checkpoint.spelling import Spelling
from nibble.model import offloading
from nibble.model.architecture import Architecture
from nibble.model.contexts import tiles
from nibble.model.contexts.interface import Context
from nibble.model.contexts.tree import TreeContext
from nibble.model.layers.mlp import Router
from nibble.model.layers.residual import Stream
from nibble.model.loading.loader import Held, Loader
from nibble.model.loading.source import Source
from nibble.model.recompute import Savings, recomputed
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.nvfp4.gpus import runs_triton
from nibble.nvfp4.layers import PackedLayer
from nibble.ops.choose import Kernels
from nibble.ops.linear.projection import Projection
from nibble.ops.report import report
from nibble.ops.score.reference import Head, Scores
from nibble.ops.score.truncation import WHOLE, Truncation
from nibble.ops.tree import TokenTree


class LanguageModel(nn.Module):
    spelling = Spelling()
    """That of its checkpoint, in which its adapters are written."""

    def __init__(
        self,
        source: Source,
        architecture: Architecture,
        settings: ModelSettings,
        lora: LoraSettings | None = None,
        seed: int = 0,
        rehearse: Callable[["LanguageModel"], object] | None = None,
    ) -> None:
        """`rehearse` gets the model as soon as it has a layer of each kind, before the others are read."""
        super().__init__()
        loader = Loader(source, architecture, settings, lora, seed)
        self.architecture, self.lora, self.ranks, self.held = architecture, lora, loader.ranks, loader.held
        self.dtype, self.replica, self.settings = loader.dtype, loader.replica, settings
        self.dropout, self.backend = loader.dropout, loader.backend
        self.recompute_plan: Callable[[int], Savings] | None = None
        """For a micro-batch of so many tokens. Without it, the settings say how many layers to recompute."""
        first, last = architecture.block.ends(architecture)
        self.stage, self.pipeline = loader.stages[self.ranks.groups.pp.rank()], None
        if self.stage.is_first:
            self.embedding = first.build(loader, "model", 0)
        earliest = len(self.held)
        if self.stage.is_last:
            self.norm = last.build(loader, "model", architecture.layers)
            self.lm_head = loader.head()
            part, scale = self.ranks.groups.tp.rank(), architecture.logit_scale
            self.head = Head(
                self.lm_head,
                architecture.vocabulary,
                scale,
                part,
                self.ranks.join_columns,
                architecture.logit_cap,
            )
        latest = list(self.held)[earliest:]
        self.projections = loader.projections
        """By module: all that can have a LoRA, and the others that a checkpoint stores."""
        self.offload, self.expert_cache = loader.offload, None
        self.choose_kernels()
        self.blocks: Any = nn.ModuleList()
        first_layers = architecture.layers_to_meet_all_parts
        self._add_blocks(loader, self.stage.layers[:first_layers])
        if rehearse:
            rehearse(self)
        self._add_blocks(loader, self.stage.layers[first_layers:])
        for name in latest:  # The gradient's norm sums in this order, so a run's last bits depend on it.
            self.held[name] = self.held.pop(name)
        if self.ranks.pp > 1:
            from nibble.model.parallel.pipeline import Pipeline

            self.pipeline = Pipeline(self.ranks.groups, self.stage, self.dtype)
            loader.hold_other_stages()
            loader.hold_all_norms()
        if self.offload:
            self.expert_cache = offloading.attach(self.offload, self.blocks)

    def _add_blocks(self, loader: Loader, layers: range) -> None:
        self.blocks.extend(self.architecture.block(loader, layer) for layer in layers)
        self._projections = [module for module in self.modules() if isinstance(module, Projection)]
        self.routers = {module.layer: module for module in self.modules() if isinstance(module, Router)}

    def choose_kernels(self) -> None:
        """Again, for whoever has changed `settings` or `lora`."""
        device = self.ranks.device
        needs = self.architecture.needs(
            self.settings, self.lora, device.type, runs_triton(device), self.dtype
        )
        self.kernels = Kernels(needs)

    def report_kernels(self, tokens: int) -> dict[str, dict[str, str]]:
        """For micro-batches of about so many tokens."""
        experts, kinds = self.architecture.experts, self.architecture.kinds
        keys = min(filter(None, (part.keys_chosen() for part in kinds)), default=0)
        return report(
            self.kernels, self.projections, self.backend, tokens, experts.topk if experts else 1, keys
        )

    @property
    def trainable(self) -> dict[str, Held]:
        return {name: held for name, held in self.held.items() if held.parameter.requires_grad}

    def context(self, tree: TokenTree, padded: int = 0, routes_TLK: Tensor | None = None) -> TreeContext:
        if "attend" in self.kernels.slow:
            return TreeContext(tree, self.ranks, self.kernels, padded, routes_TLK)
        from nibble.model.contexts.fused import FusedContext

        return FusedContext(tree, self.ranks, self.kernels, padded, routes_TLK)

    def forward(self, context: Context, savings: Savings | None = None) -> Tensor:
        """The final hidden states [T, D] of the context's tokens, and of any that pad them.

        Before a pipeline's last stage these are zeros, as are logits and scores.
        """
        if self.pipeline and not self.stage.is_first:
            held = context.share if isinstance(context, TreeContext) else len(context.tokens)
            stream = Stream(self.pipeline.receive(held), None, self.architecture.residual_scale)
        else:
            stream = self.embedding(context)
        [stream] = self.through_blocks([stream], [context], savings)
        if self.pipeline and not self.stage.is_last:
            self.pipeline.send(stream.settled().x)
            return stream.x.new_zeros(()).expand(len(context.tokens), self.architecture.hidden)
        return context.gather(self.norm(stream, context))

    def through_blocks(
        self, streams: list[Stream], contexts: Sequence[Context], savings: Savings | None = None
    ) -> list[Stream]:
        """Layer by layer over several micro-batches. Backward takes them in the opposite order."""
        savings = savings or self._savings(
            max(len(stream.x) for stream in streams) * self.ranks.tp, contexts[0]
        )
        again = savings.layers if torch.is_grad_enabled() else 0
        if self.offload and self.settings.offload_lora and isinstance(contexts[0], TreeContext):
            self.offload.forget()
        on_host = again if self.offload else savings.on_host
        for number, context in enumerate(contexts) if savings.tile else ():
            context.tile = savings.tile if len(streams[number].x) * self.ranks.tp > savings.tile else 0
        for layer, block in enumerate(self.blocks):
            for number, context in enumerate(contexts):
                if layer < again:
                    streams[number] = recomputed(block, streams[number], context, layer < on_host)
                else:
                    streams[number] = block(streams[number], context)
        for context in contexts:
            context.carried.clear()  # Their graphs may hold the context.
        return streams

    def _savings(self, tokens: int, context: Context) -> Savings:
        """A pass without gradients has nothing to recompute, but a long one may need its tiles."""
        if not (
            torch.is_grad_enabled() or (tokens > tiles.TOKENS_A_TILE and isinstance(context, TreeContext))
        ):
            return Savings()
        if self.recompute_plan:
            return self.recompute_plan(tokens)
        return Savings(sum(map(self.settings.recomputes, range(self.architecture.layers))))

    def logits(self, hidden_ND: Tensor) -> Tensor:
        if not self.stage.is_last:
            return hidden_ND.new_zeros(len(hidden_ND), self.architecture.vocabulary, dtype=torch.float32)
        return self.head.logits(hidden_ND).float()

    def score(
        self,
        hidden_ND: Tensor,
        targets_N: Tensor,
        temperature: float = 1.0,
        entropy: bool = True,
        truncation: Truncation = WHOLE,
    ) -> Scores:
        """It never holds all the logits."""
        if not self.stage.is_last:
            return Scores(*hidden_ND.new_zeros(3, len(hidden_ND), dtype=torch.float32))
        return self.kernels.training.score(self.head, hidden_ND, targets_N, temperature, entropy, truncation)

    def publish(self) -> None:
        """Rounds the LoRA as it is now into the copy that decoding reads."""
        for projection in self._projections:
            if projection.lora is not None:
                projection.lora.publish(self.dtype)

    @contextmanager
    def merged(self, budget_bytes: float) -> Iterator[None]:
        """While sampling, spends a fixed scratch budget so as not to dequantize at every token.

        In bf16 the LoRA stays apart, since most of it would be rounded away in the sum.
        """
        holding, budget_bytes = [], 0 if self.offload else budget_bytes
        try:
            for projection in self._projections:
                if (size := self.dtype.itemsize * projection.values) > budget_bytes:
                    continue
                if self.dtype == torch.float32:
                    projection.merge()
                    budget_bytes -= size
                elif isinstance(base := projection.base, PackedLayer):
                    base.held = base.dequantize(self.dtype)
                    holding.append(base)
                    budget_bytes -= size
            yield
        finally:
            for base in holding:
                base.held = None
            for projection in self._projections:
                projection.merged = None
