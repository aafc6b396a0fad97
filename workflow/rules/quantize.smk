if not runs.comes_packed:

    rule quantize:
        input:
            f"{ROOT}/base",
        output:
            directory(f"{ROOT}/nvfp4"),
        log:
            f"{ROOT}/logs/quantize.log",
        params:
            pack=runs.rig.pack,
        threads: runs.rig.threads
        resources:
            **runs.resources("quantize"),
        shell:
            "{NIBBLE} quantize {input:q} {output:q} --pack {params.pack} 2>&1 | tee {log:q}"

    use rule quantize as variant_quantize with:
        input:
            "{variant}/base",
        output:
            directory("{variant}/nvfp4"),
        log:
            "{variant}/logs/quantize.log",
