"""Pretrained models in place of Mario: each in bf16 and under each rounding -> SFT -> RL -> report."""

from nibble.experiment.pretrained.exercises import REWARD

pretrained = runs.rig.pretrained
RUN = ROOT + "/study/{model}-{precision}/seed{seed}"


wildcard_constraints:
    model=r"\w+",
    precision="[a-z0-9]+",
    rounding="|".join(pretrained.roundings),
    seed=r"\d+",


def pretrained_settings_of(stage):
    return lambda wildcards: runs.pretrained_arguments(wildcards.model, stage, int(wildcards.seed))


rule fetch:
    output:
        directory(ROOT + "/models/{model}-bf16"),
    log:
        ROOT + "/logs/fetch-{model}.log",
    params:
        model=lambda wildcards: pretrained.models[wildcards.model].model,
    localrule: True
    shell:
        "{NIBBLE} fetch {params.model:q} {output:q} --unpacked 2>&1 | tee {log:q}"


rule quantize:
    input:
        rules.fetch.output,
    output:
        directory(ROOT + "/models/{model}-{rounding}"),
    log:
        ROOT + "/logs/quantize-{model}-{rounding}.log",
    params:
        pack=["--pack", runs.rig.pack] if "pack" in runs.rig.model_fields_set else [],
    threads: runs.rig.threads
    resources:
        **runs.resources("quantize"),
    shell:
        "{NIBBLE} quantize {input:q} {output:q} {params.pack} --rounding {wildcards.rounding}"
        " 2>&1 | tee {log:q}"


rule exercise:
    output:
        ROOT + "/data/{model}-{stage}.jsonl",
    log:
        ROOT + "/logs/exercise-{model}-{stage}.log",
    params:
        name=lambda wildcards: pretrained.models[wildcards.model].exercise,
    localrule: True
    shell:
        "{NIBBLE} exercise {params.name} {wildcards.stage} --out {output:q} 2>&1 | tee {log:q}"


rule sft:
    input:
        model=ROOT + "/models/{model}-{precision}",
        data=ROOT + "/data/{model}-sft.jsonl",
    output:
        **training_outputs(f"{RUN}/sft"),
    log:
        f"{RUN}/logs/sft.log",
    params:
        settings=pretrained_settings_of("sft"),
        out=subpath(output.metrics, parent=True),
    threads: runs.rig.threads
    resources:
        **runs.resources("sft"),
    shell:
        "{NIBBLE} sft --model {input.model:q} --data {input.data:q} --out {params.out:q}"
        " --states {params.out:q}/states {params.settings:q} 2>&1 | tee -i {log:q}"


rule rl:
    input:
        model=rules.sft.input.model,
        data=ROOT + "/data/{model}-rl.jsonl",
        adapter=rules.sft.output.adapter,
    output:
        **training_outputs(f"{RUN}/rl"),
        evaluation=f"{RUN}/rl/evaluation.json",
    log:
        f"{RUN}/logs/rl.log",
    params:
        settings=pretrained_settings_of("rl"),
        out=subpath(output.metrics, parent=True),
    threads: runs.rig.threads
    resources:
        **runs.resources("rl"),
    shell:
        "{NIBBLE} rl --model {input.model:q} --adapter {input.adapter:q} --task {REWARD:q} --data {input.data:q}"
        " --out {params.out:q} --states {params.out:q}/states {params.settings:q} 2>&1 | tee -i {log:q}"


rule report:
    input:
        rules.study_plan.output,
        runs.pretrained_logs,
    output:
        f"{ROOT}/claims.json",
        summary=f"{ROOT}/summary.txt",
    log:
        f"{ROOT}/logs/report.log",
    params:
        folder=subpath(output.summary, parent=True),
    localrule: True
    shell:
        "{NIBBLE} report {params.folder:q} 2>&1 > {output.summary:q} | tee {log:q}"


rule study:
    input:
        rules.report.output,
    localrule: True
