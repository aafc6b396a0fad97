rule base:
    output:
        directory(f"{ROOT}/base"),
    log:
        f"{ROOT}/logs/base.log",
    params:
        settings=settings_of("base"),
    threads: runs.rig.threads
    shell:
        "{NIBBLE} base --out {output:q} {params.settings:q} 2>&1 | tee {log:q}"


use rule base as variant_base with:
    output:
        directory("{variant}/base"),
    log:
        "{variant}/logs/base.log",
