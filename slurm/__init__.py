"""Job templates, shipped as ``lit_ceq.slurm``."""
