"""Text that names no framework: shell scripts, Slurm lines, Hydra overrides, flags and logs."""
