rule demos:
    output:
        f"{ROOT}/demos.jsonl",
    log:
        f"{ROOT}/logs/demos.log",
    params:
        arguments=lambda wildcards: run_of(wildcards).demo_arguments,
    localrule: True
    shell:
        "{NIBBLE} demos --out {output:q} {params.arguments:q} 2>&1 | tee -i {log:q}"


rule sft:
    input:
        model=model_of,
        data=lambda wildcards: f"{run_of(wildcards).folder}/demos.jsonl",
    output:
        **training_outputs(f"{ROOT}/sft"),
    log:
        f"{ROOT}/logs/sft.log",
    params:
        settings=settings_of("sft"),
        out=subpath(output.metrics, parent=True),
    threads: runs.rig.threads
    resources:
        **runs.resources("sft"),
    shell:
        "{NIBBLE} sft --model {input.model:q} --data {input.data:q} --out {params.out:q}"
        " --states {params.out:q}/states {params.settings:q} 2>&1 | tee -i {log:q}"


use rule demos as variant_demos with:
    output:
        "{variant}/demos.jsonl",
    log:
        "{variant}/logs/demos.log",


use rule sft as variant_sft with:
    output:
        **training_outputs("{variant}/sft"),
    log:
        "{variant}/logs/sft.log",
