"""What a rig needs on a cluster: its model, its Slurm jobs, and RL over two nodes."""
