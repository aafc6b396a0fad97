# The first five layers of a pretrained model, on any CPU. docs/reference/settings.md lists the settings.
model: HuggingFaceTB/SmolLM2-135M-Instruct
layers: 5
vocabulary: 8192 # Of 49,152. The whole head would cost more than the five layers.
threads: 1
pack: all
demos: opening

training:
  lora: {rank: 64} # The published rank.
  betas: [0.9, 0.98] # These two are Miles's, the framework that the original forked.
  weight_decay: 0.1

sft:
  steps: 80
  batch_size: 8
  lr: 1.0e-3
  held_out: 0.125
  keep_copies_together: true

# The sweep chose the rate, its warm-up and the truncation. docs/study/experiment.md has the search.
rl:
  steps: 200
  lr: 5.0e-3
  warmup_steps: 200 # So the rate rises for the whole run.
  top_p: 0.95
  top_k: 50 # It acts only where top_p keeps more, and spares a sort of the whole vocabulary.
  max_tokens: 220
  evaluation_samples: 0
  speculative: true
  max_step_kl: null # The published run had no such bound.

# Not every tokenizer can be cut, or spells a plan as briefly.
with_model: {vocabulary: null, rl: {max_tokens: 375}}

study:
  dapo: {seeds: &eight [600, 601, 602, 603, 604, 605, 606, 607]}
  grpo:
    seeds: *eight
    rl: &grpo {dynamic_sampling: false, clip_high: 0.2, token_level_loss: false}
  grpo-entropy: {seeds: *eight, rl: {<<: *grpo, entropy_bonus: 0.1}}
  bf16: {seeds: *eight, quantized: false}
  # nibble's own defaults for RL, which decide no verdict.
  defaults:
    seeds: [600, 601, 602]
    rl: {steps: 100, lr: 1.0e-4, warmup_steps: 0, top_p: 1, top_k: 0, betas: [0.9, 0.999], weight_decay: 0, max_step_kl: 1}
precision_arms: [dapo, bf16]
intervene: {grpo-entropy: [600, 601, 602]}

default_arms: [grpo-entropy, bf16]
default_arms_share_seed: true

sweep:
  arms: [grpo-entropy]
  rl: {top_p: 1, top_k: 0, split_gradients: false}
  points:
    - {seeds: [100], rl: {lr: 0.0004, warmup_steps: 10}}
    - {seeds: [100], rl: {lr: 0.003, warmup_steps: 200}}
    - {seeds: [100], rl: {lr: 0.001, warmup_steps: 100}}
    - {seeds: [100], rl: {lr: 0.0004, warmup_steps: 10, top_p: 0.95}}
    # A second round, since only the rate that kept rising had made reward rise and fall.
    - {seeds: [100], rl: {lr: 0.005, warmup_steps: 200, top_p: 0.95}, arms: &both [grpo-entropy, dapo]}
    - {seeds: [100], rl: {lr: 0.005, warmup_steps: 200}, arms: *both}
    # These had no part in the choice.
    - {seeds: [100], rl: &chosen {lr: 0.005, warmup_steps: 200, top_p: 0.95, top_k: 50}, sft: {steps: 160}}
    - {seeds: [100], rl: {<<: *chosen, updates: 2}}
    - {seeds: [100], rl: *chosen, sft: {steps: 40}, model: ibm-granite/granite-3.1-1b-a400m-instruct}
