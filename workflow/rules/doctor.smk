rule doctor:
    """Has no input and no output, so that it always runs and queues nothing."""
    log:
        f"{ROOT}/logs/doctor.log",
    params:
        arguments=runs.doctor_arguments,
    localrule: True
    shell:
        "{NIBBLE} doctor --login-node {params.arguments:q} 2>&1 | tee {log:q}"
