# The two precision claims on pretrained models, on any CPU. docs/reference/settings.md lists the settings.
threads: 1

pretrained:
  seeds: [10, 11, 12, 13, 14]
  roundings: [nearest, calibrated]
  models:
    smollm2: # The settings are those of examples/larger.
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      exercise: largest
      sft: {steps: 10, held_out: 0.1}
      rl: {steps: 30, groups: 8, group_size: 8, max_draws: 2, max_tokens: 4, held_out: 0.1, max_step_kl: null}
    granite: # And these of examples/experts.
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      exercise: orders
      sft: {steps: 8, batch_size: 8, held_out: 0.25, lora: {rank: 8, alpha: 16, experts: each}}
