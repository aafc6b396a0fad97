"""A true answer to each of TRL's and PEFT's names. The nearest spelling misleads: `beta` is not `betas`."""

from fnmatch import fnmatchcase

IN_DISTILLATION = {
    "beta": "loss_type chooses the divergence, forward_kl for a beta of 0 or reverse_kl for 1",
    "lmbda": "on_policy chooses between the data's answers, for 0, and the student's own, for 1",
}
OTHERS_NAMES = {
    **{"beta": "kl_coefficient", "epsilon": "clip_low", "epsilon_high": "clip_high"},
    **{"num_generations": "group_size", "num_iterations": "updates", "entropy_coef": "entropy_bonus"},
    **{"max_completion_length": "max_tokens", "max_new_tokens": "max_tokens", "max_seq_length": "max_length"},
    **{"mask_truncated_completions": "mask_truncated", "per_device_train_batch_size": "batch_size"},
    **{"learning_rate": "lr", "lr_scheduler_type": "decay", "adam_beta1": "betas", "adam_beta2": "betas"},
    **{"max_steps": "steps", "max_grad_norm": "clip_grad", "eval_steps": "evaluate_every"},
    **{"chat_template_kwargs": "template_options", "chat_template_path": "chat_template"},
    **{"enable_thinking": "template_options.enable_thinking", "report_to": "trackers"},
    **{"r": "lora.rank", "lora_r": "lora.rank", "lora_alpha": "lora.alpha", "target_modules": "lora.targets"},
    **{"gradient_checkpointing": "model.recompute", "num_train_epochs": "epochs"},
    **{"activation_checkpointing": "model.recompute", "max_tool_calling_iterations": "max_turns"},
    **{"scale_rewards": "scale_advantages", "importance_sampling_level": "ratio", "peft_config": "lora"},
    **{"lora_dropout": "lora.dropout", "use_rslora": "lora.rslora", "target_parameters": "lora.experts"},
    **{"hub_model_id": "push_to_hub", "full_determinism": "model.deterministic", "data_seed": "seed"},
    **{
        "vllm_importance_sampling_clip_max": "importance_cap",
        "vllm_importance_sampling_cap": "importance_cap",
    },
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
}
# Names that RL has no one setting for.
RL_ADVICE = {
    "loss_type": (
        "dapo is the default, grpo is token_level_loss=false, dr_grpo is fixed_length_loss=true, "
        "and cispo is surrogate=cispo"
    ),
    "samples": "evaluation_samples is how many are evaluated, and group_size how many share a prompt",
    "patience_seconds": "a CPU waits for slow episodes, and a GPU does with model.deterministic=true",
    "reward_funcs": "nibble calls that 'reward'",
    "per_device_train_batch_size": "a step takes `groups` prompts, with `group_size` samples of each",
}

# Each answer with its names. One that ends in * stands for all that begin so. The first to fit counts.
_ANSWERS = {
    "the folder is --out, or in Python the argument `out`": "output_dir",
    "the base is --model, or in Python the first argument": (
        "base_model_name_or_path revision model_init_kwargs"
    ),
    "a run resumes by itself, where it was in its data, unless it is given --fresh": (
        "resume_from_checkpoint ignore_data_skip restore_callback_states_* enable_jit_checkpoint"
    ),
    "a step is always one whole batch, and micro_batch_tokens bounds the memory": (
        "gradient_accumulation_steps auto_find_batch_size per_device_eval_batch_size eval_accumulation_steps "
        "average_tokens_across_devices"
    ),
    "a step takes `groups` prompts, and makes `updates` updates on them": (
        "generation_batch_size steps_per_generation"
    ),
    "model.dtype is bf16 or fp32": "bf16* fp16* tf32 cast_lm_head_to_fp32",
    "that is model.device=cpu": "use_cpu",
    "the optimizer is always AdamW, with an epsilon of 1e-8": "optim optim_* adam_epsilon",
    "the schedule is set by decay, and warmup_steps or warmup_ratio": "lr_scheduler_kwargs",
    "save_seconds times the saves, of which two are kept, and keep_every keeps adapters": "save_*",
    "every run that holds rows out keeps its best adapter in best/": (
        "load_best_model_at_end metric_for_best_model greater_is_better"
    ),
    "nothing is ever padded, and sequences cannot see each other": (
        "packing* eval_packing padding_free pad_to_multiple_of pad_token"
    ),
    "held_out or --eval-data gives the rows, evaluated at the start and each evaluate_every steps": (
        "eval_* do_eval batch_eval_metrics include_for_metrics prediction_loss_only num_generations_eval"
    ),
    "every step is logged to metrics.jsonl, which `trackers` copies, and RL keeps samples.jsonl": (
        "logging_* log_* disable_tqdm num_completions_to_print include_num_input_tokens_seen "
        "skip_memory_metrics trackio_* project"
    ),
    "push_to_hub=NAME uploads the last adapter when the run ends, with the token in HF_TOKEN": "hub_*",
    "--gpus starts the ranks, and model.parallel divides the model": (
        "ddp_* fsdp* deepspeed accelerator_config parallelism_config local_rank ds3_* megatron_*"
    ),
    "the sampler's gap is always corrected, token by token, up to importance_cap": "vllm_importance_*",
    "nibble samples with its own engine, or under --sampler with SGLang": (
        "use_vllm vllm_* use_transformers_* transformers_* cache_implementation use_cache"
    ),
    "the fused kernels are on unless model.fused=false": "torch_compile* use_liger_kernel liger_*",
    "the memory plan decides that, unless model.recompute does": (
        "activation_* gradient_checkpointing_kwargs torch_empty_cache_steps"
    ),
    "the loss always covers just the assistant's tokens, and all of a plain text": (
        "assistant_only_loss completion_only_loss"
    ),
    "`columns` names the data's columns, as in columns.text=NAME": "dataset_text_field label_names",
    "nibble reads the data itself, and shuffles it for each pass": (
        "dataloader_* dataset_* shuffle_dataset remove_unused_columns train_sampling_strategy length_column_*"
    ),
    "too_long says what becomes of a row over max_length": "truncation_mode max_prompt_length",
    "the chat template decides the stop token": "eos_token",
    "nibble never runs a checkpoint's code": "trust_remote_code",
    "the router stays frozen, and has no loss": "router_aux_loss_coef",
    "there is no dropout unless lora.dropout is set": "disable_dropout",
    "a reward's weight goes with it: --task FILE.py:NAME=WEIGHT, or the argument reward_weights": (
        "reward_weights"
    ),
    "sampling takes temperature, top_k, top_p, min_p and stop, and has no penalties": (
        "repetition_penalty generation_kwargs"
    ),
    "the reference is always the model that the run began with": "sync_ref_model ref_model* precompute_ref_*",
    "DPO has one loss_type, and sft_weight adds SFT's loss to it": "loss_weights rpo_alpha",
    "this command has one loss; `nibble dpo` has a loss_type": "loss_type",
    "RL has no such setting, but --loss FILE.py:NAME takes a loss of your own": (
        "delta sapo_* vespo_* top_entropy_quantile use_adaptive_entropy entropy_coef_* entropy_target "
        "off_policy_mask_threshold use_bias_correction_kl"
    ),
    "nibble has no such loss, but nibble.load takes any of your own": (
        "label_smoothing* ld_alpha f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau"
    ),
    "nibble trains a plain LoRA of one rank, on the lora.targets of every layer": (
        "task_type peft_type peft_version auto_mapping inference_mode exclude_modules fan_in_fan_out bias "
        "modules_to_save init_lora_weights layers_to_transform layers_pattern rank_pattern alpha_pattern "
        "trainable_token_indices loftq_config eva_config corda_config astra_config lora_ga_config use_dora "
        "velora_config alora_invocation_tokens use_qalora qalora_group_size monteclora_config lora_bias "
        "layer_replication runtime_config use_bdlora arrow_config kasa_config ensure_weight_tying"
    ),
    "nibble has no counterpart to that setting of TRL's": (
        "neftune_noise_alpha debug do_train do_predict multi_objective_aggregation"
    ),
}


def answer_to(name: str) -> str | None:
    """For those that have no one setting here."""
    fitting = (text for text, names in _ANSWERS.items() if any(fnmatchcase(name, n) for n in names.split()))
    return next(fitting, None)
