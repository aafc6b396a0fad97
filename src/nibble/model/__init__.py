"""A Hugging Face checkpoint as a Megatron-Core model, with packed weights and LoRA."""
