"""Configs, run folders, sweeps and Slurm. Nothing here imports torch."""
