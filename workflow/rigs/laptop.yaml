# A five-layer GLM-5.2 of 2.7M parameters, on any CPU. docs/reference/settings.md lists the settings.
seed: 0
threads: 1 # The matrices are too small to gain from more, and two jobs then fit two cores.
pack: all
memory_tokens: 768
demos: opening # So that held-out loss has something to fall by.

training:
  lora: {rank: 64, experts: each} # The published rank.

base:
  steps: 200
  mario: {levels: [1-1, 2-1, 3-1, 4-1]}

sft:
  steps: 30
  lr: 3.0e-4
  held_out: 0.125
  keep_copies_together: false # The split of the recorded study: see docs/study/findings.md#precision.
  evaluate_every: 3

rl:
  steps: 200
  lr: 1.0e-3
  betas: [0, 0.999]
  max_tokens: 49 # 48 moves and a stop.
  evaluation_samples: 256
  save_seconds: 30
  max_step_kl: 1 # Without it, some runs reach the flag and then collapse.

# A pretrained tokenizer takes several tokens for a move, and Mario's settings are no guide to another task's.
with_model: {sft: &whole {keep_copies_together: true}, rl: {max_tokens: 375}}
with_task: {sft: *whole, rl: {max_tokens: 256}}

study:
  # Precision and limits. All four stop at 120 steps: later, most seeds only sit at the flag, and look alike.
  nvfp4:
    seeds: &twenty [500, 501, 502, 503, 504, 505, 506, 507, 508, 509, 510, 511, 512, 513, 514, 515, 516, 517, 518, 519]
    rl: &plain {max_step_kl: null, steps: 120}
  bf16: {seeds: *twenty, quantized: false, rl: &unscored {<<: *plain, evaluation_samples: 0}}
  wide:
    seeds: &ten [500, 501, 502, 503, 504, 505, 506, 507, 508, 509]
    base:
      shape: {hidden_size: 384, intermediate_size: 1024, moe_intermediate_size: 192, num_attention_heads: 8}
    rl: *unscored
  prompts: {seeds: *ten, rl: {<<: *unscored, groups: 4, mario: {levels: [1-1, 2-1, 3-1, 4-1]}}}

  # Collapse. The sweep chose the one setting of all four arms, on runs of this length.
  dapo:
    seeds: *twenty
    rl: &dapo {max_step_kl: null, steps: 150, lr: 0.0015, clip_grad: 0.15, updates: 1, evaluation_samples: 0}
  dapo-entropy: {seeds: *twenty, rl: {<<: *dapo, entropy_bonus: 0.1}}
  grpo:
    seeds: *twenty
    rl: &grpo {<<: *dapo, dynamic_sampling: false, clip_high: 0.2, token_level_loss: false}
  grpo-entropy: {seeds: *twenty, rl: &bonus {<<: *grpo, entropy_bonus: 0.1}}

  # Cures, which decide no verdict. With one update to a batch, clip-higher never acts.
  dapo-twice: {seeds: *ten, rl: {<<: *dapo, updates: 2}}
  guarded: {seeds: *twenty, rl: &guarded {<<: *bonus, max_step_kl: 1, split_gradients: false}}
  # On seed 102, the guard kept 52% of an update on average.
  slower: {seeds: *ten, rl: {<<: *guarded, max_step_kl: null, lr: 0.0008}}
  guarded-3x: {seeds: *ten, rl: {<<: *guarded, lr: 0.0045}}
  unguarded-3x: {seeds: *ten, rl: {<<: *guarded, max_step_kl: null, lr: 0.0045}}
  guarded-10x: {seeds: *ten, rl: {<<: *guarded, lr: 0.015}}
  unguarded-10x: {seeds: *ten, rl: {<<: *guarded, max_step_kl: null, lr: 0.015}}

default_arms: [grpo-entropy, bf16]
default_arms_share_seed: true

sweep:
  arms: [grpo-entropy, dapo]
  rl: {steps: 150}
  points:
    - {seeds: [100], rl: {lr: 0.001, clip_grad: 1.0, updates: 1}}
    - {seeds: [100], rl: {lr: 0.002, clip_grad: 1.0, updates: 1}}
    - {seeds: [100], rl: {lr: 0.004, clip_grad: 1.0, updates: 1}}
    - {seeds: [100], rl: {lr: 0.001, clip_grad: 0.15, updates: 1}}
    - {seeds: [100], rl: {lr: 0.002, clip_grad: 0.15, updates: 1}}
    - {seeds: [100], rl: {lr: 0.004, clip_grad: 0.15, updates: 1}}
    - {seeds: [100], rl: {lr: 0.001, clip_grad: 1.0, updates: 2}}
    - {seeds: [100], rl: {lr: 0.002, clip_grad: 1.0, updates: 2}}
    - {seeds: [100], rl: {lr: 0.004, clip_grad: 1.0, updates: 2}}
    - {seeds: [100], rl: {lr: 0.001, clip_grad: 0.15, updates: 2}}
    - {seeds: [100], rl: {lr: 0.002, clip_grad: 0.15, updates: 2}}
    - {seeds: [100], rl: {lr: 0.004, clip_grad: 0.15, updates: 2}}
    # A second round, around the settings that came closest to the published picture.
    - {seeds: [101], rl: {lr: 0.001, clip_grad: 1.0, updates: 2}}
    - {seeds: [100, 101], rl: {lr: 0.0015, clip_grad: 1.0, updates: 1}}
    - {seeds: [100, 101], rl: {lr: 0.0015, clip_grad: 0.15, updates: 1}}

# `snakemake sighted`: two layers, which read eight words and answer with one. docs/study/sighted.md has the search.
sighted:
  base:
    examples: 4000
    steps: 500
    batch_size: 32
    lr: 3.0e-3
    held_out: 0
    deviation: 0.06
    head_deviation: 0.15
    shape:
      num_hidden_layers: 2
      first_k_dense_replace: 1
      hidden_size: 96
      intermediate_size: 192
      moe_intermediate_size: 32
      n_routed_experts: 4
      q_lora_rank: 32
      qk_nope_head_dim: 16
      v_head_dim: 32
      index_n_heads: 2
      index_head_dim: 16
  rl:
    steps: 80
    group_size: 24
    updates: 4
    lr: 5.0e-4
    betas: [0.5, 0.999]
    warmup_steps: 4
    decay: linear
    discount: 0.6
    entropy_bonus: 0.03
    dynamic_sampling: false # Games with one total still differ turn by turn.
    split_gradients: false
    max_tokens: 1
    max_turns: 150
    max_length: 64
    evaluation_samples: 32
    save_seconds: 30
    max_step_kl: null
    lora: {rank: 64, experts: each, targets: all-linear, dtype: fp32}
