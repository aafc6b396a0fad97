# GLM-5.2 on one GPU of 80 GB, with its experts and their LoRA in host memory. docs/guide/cluster.md is the runbook.
model: zai-org/GLM-5.2 # Or nvidia/GLM-5.2-NVFP4, which is used as it comes.
pack: experts # As NVIDIA's is.
disk_gb: {bf16: 1510, nvfp4: 465, run: 450}
memory_tokens: 4096
memory_layers: 5 # The three forms that are compared must fit the GPU.
memory_glm52: all # By the planner, the packing nearest to the published 56 and 110 GB.
threads: 16
sampler: embedded

# The limits are guesses. A run that meets one has saved, and resumes.
jobs:
  quantize: {cpus: 8, memory_gb: 64, minutes: 720}
  memory: {gpus: 1, cpus: 8, memory_gb: 128, minutes: 60}
  sft: {gpus: 1, cpus: 16, memory_gb: 700, minutes: 240}
  rl: {gpus: 1, cpus: 16, memory_gb: 700, minutes: 2880}

training:
  save_seconds: 1800 # A state is 120 GB.
  lora: {rank: 64, experts: shared-outer} # A pair for each expert fits no GPU.
  model:
    backend: triton # W4A16. Or te, on B200s.
    recompute: true # Nothing says to offload: the plan chooses that.

sft:
  steps: 30
  lr: 1.0e-4
  held_out: 0.125
  evaluate_every: 3

rl:
  max_step_kl: null # The published run had no such bound.
  steps: 350
  lr: 5.0e-5
  max_tokens: 375 # The longest plan's bytes and a stop: enough however the tokenizer cuts it.
  mario:
    prompt: >-
      You are playing level {level} of Super Mario Bros. You cannot see the screen, so write your whole
      plan now. Mario always runs to the right, and there are three moves: run (16 frames on the ground),
      hop (a low jump, 32 frames) and leap (a high, long jump, 48 frames). Number the moves from 1 and put
      one space between them, like this: 1:run 2:hop 3:leap. The plan ends after 48 moves, when Mario dies,
      or after two moves in a row that take him no further. You score the distance that he covers. Get him
      past the enemies, pipes and pits to the flag. Answer with the plan and nothing else.

study:
  dapo: {}
  grpo-entropy:
    rl: {dynamic_sampling: false, clip_high: 0.2, token_level_loss: false, entropy_bonus: 0.1}
default_arms: [dapo, grpo-entropy]
reuse_main_run: true
