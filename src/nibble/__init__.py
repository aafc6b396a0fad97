"""LoRA fine-tuning and RL over mixture-of-experts models whose weights stay in NVFP4."""
