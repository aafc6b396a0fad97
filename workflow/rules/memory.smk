rule memory:
    input:
        f"{ROOT}/nvfp4",
    output:
        f"{ROOT}/memory.json",
    log:
        f"{ROOT}/logs/memory.log",
    params:
        tokens=runs.rig.memory_tokens,
    threads: runs.rig.threads
    shell:
        "{NIBBLE} memory {input:q} --tokens {params.tokens} --measure --compare --out {output:q}"
        " 2>&1 | tee {log:q}"
