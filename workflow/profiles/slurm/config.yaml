# Each rule's nodes, GPUs and time are under `jobs` in the rig's file. Account and partition are yours. They
# come from your own profile named slurm, or from --default-resources slurm_account=NAME slurm_partition=NAME
__use_yte__: true
__definitions__:
  - from nibble.experiment.cluster.profile import users_placement
__variables__:
  theirs: ?users_placement()
default-resources: ?theirs.get("default-resources")
slurm-qos: ?theirs.get("slurm-qos")
slurm-reservation: ?theirs.get("slurm-reservation")

executor: slurm
configfile: rig.yaml # Not `config`, which any --config on the command line would replace whole.
jobs: 4
keep-going: true # Otherwise one arm's failure would hold back the others.
latency-wait: 120
slurm-status-command: squeue # With sacct, a cancelled job can hang the workflow.
slurm-init-seconds-before-status-checks: 15
