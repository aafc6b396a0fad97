FIRST_LAYERS = [f"--layers={runs.rig.memory_layers}"] if runs.rig.memory_layers else []


rule memory:
    input:
        f"{ROOT}/nvfp4",
    output:
        f"{ROOT}/memory.json",
    log:
        f"{ROOT}/logs/memory.log",
    params:
        arguments=runs.main.memory_arguments + FIRST_LAYERS,
    threads: runs.rig.threads
    resources:
        **runs.resources("memory"),
    shell:
        "{NIBBLE} memory {input:q} {params.arguments:q} --measure --compare --out {output:q}"
        " 2>&1 | tee {log:q}"


if runs.rig.memory_glm52:

    rule memory_glm52:
        """One rank of the whole GLM-5.2, on random weights, in the published layout."""
        output:
            f"{ROOT}/memory-glm52.json",
        log:
            f"{ROOT}/logs/memory_glm52.log",
        params:
            pack=runs.rig.memory_glm52,
            arguments=runs.main.memory_arguments,
        threads: runs.rig.threads
        resources:
            **runs.resources("memory"),
        shell:
            "{NIBBLE} memory glm52 --tp 4 --ep 4 --etp 2 --pack {params.pack} {params.arguments:q}"
            " --measure --compare --out {output:q} 2>&1 | tee {log:q}"
