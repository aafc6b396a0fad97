if not runs.comes_packed:

    rule quantize:
        input:
            f"{ROOT}/base",
            runs.calibration_files,
        output:
            directory(f"{ROOT}/nvfp4"),
        log:
            f"{ROOT}/logs/quantize.log",
        params:
            pack=runs.rig.pack,
            rounding=runs.rounding_arguments,
        threads: runs.rig.threads
        resources:
            **runs.resources("quantize"),
        shell:
            "{NIBBLE} quantize {input[0]:q} {output:q} --pack {params.pack} {params.rounding:q} 2>&1 | tee {log:q}"

    use rule quantize as variant_quantize with:
        input:
            "{variant}/base",
            runs.calibration_files,
        output:
            directory("{variant}/nvfp4"),
        log:
            "{variant}/logs/quantize.log",
