rule twin:
    """An arm that would repeat the rig's own run links to it, three folders up."""
    input:
        rules.referee.output.verdict,
    output:
        "{twin}/referee.json",
    log:
        "{twin}/logs/twin.log",
    localrule: True
    shell:
        "ln -sf ../../../{{sft,rl,final_plan.json}} {wildcards.twin:q} 2> {log:q} && cp {input:q} {output:q}"


rule study:
    input:
        rules.study_plan.output,
        [f"{run.folder}/referee.json" for arm in runs.study.values() for run in arm],
    log:
        f"{ROOT}/logs/study.log",
    params:
        folder=lambda _: ROOT,
    localrule: True
    shell:
        "{NIBBLE} report {params.folder:q} 2>&1 | tee {log:q}"


use rule study as sweep with:
    input:
        [f"{run.folder}/rl/evaluation.json" for run in runs.sweep],
    log:
        f"{ROOT}/logs/sweep.log",
