# Each rule's nodes, GPUs and time are under `jobs` in the rig's file. Account and partition are yours:
#   --default-resources slurm_account=NAME slurm_partition=NAME
executor: slurm
configfile: rig.yaml # Not `config`, which any --config on the command line would replace whole.
jobs: 4
keep-going: true # Otherwise one arm's failure would hold back the others.
latency-wait: 120
slurm-status-command: squeue # With sacct, a cancelled job can hang the workflow.
slurm-init-seconds-before-status-checks: 15
