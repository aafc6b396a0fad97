rule study_plan:
    """Tells the report which runs to expect, so that a missing one is noticed."""
    output:
        f"{ROOT}/study/plan.json",
    log:
        f"{ROOT}/logs/study_plan.log",
    params:
        plan=lambda _: runs.study_plan,
    localrule: True
    shell:
        "echo {params.plan:q} > {output:q} 2> {log:q}"


rule record:
    """Has no input, so that it takes whatever has finished and starts nothing."""
    log:
        f"{ROOT}/logs/record.log",
    params:
        folder=ROOT,
        out=f"results/reference/{runs.rig.rig}",
    localrule: True
    shell:
        "{NIBBLE} record {params.folder:q} {params.out:q} 2>&1 | tee {log:q}"


rule figures:
    log:
        f"{ROOT}/logs/figures.log",
    localrule: True
    shell:
        "{NIBBLE} report --reference results/reference 2>&1 | tee {log:q}"
