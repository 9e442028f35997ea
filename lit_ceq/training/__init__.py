"""Training and evaluation with Lightning. ``train`` is the way in from Python."""

from contextlib import nullcontext
from dataclasses import replace

from lit_ceq.files import write_text
from lit_ceq.progress import say
from lit_ceq.runs.config import check
from lit_ceq.runs.folder import RunFolder
from lit_ceq.runs.launch import detect_launch, slurm_job_id
from lit_ceq.runs.schema import Config

__all__ = ["train"]


def train(config: Config) -> RunFolder:
    """Start a run, resume it, or find it finished."""
    run, launch = RunFolder.of(config), detect_launch(config.trainer)
    launched = replace(config.trainer, devices=launch.devices, num_nodes=launch.nodes)
    check(replace(config, trainer=launched))
    # Users' folders change under the same path, so only reading them tells.
    is_known_data = config.data.source != "folder"
    if run.is_finished(config) and is_known_data and run.config().data.root == config.data.root:
        if launch.rank == 0:
            say(f"{run.path} is finished.")
        return run
    with run.writing() if launch.rank == 0 else nullcontext():
        run.check_same_experiment(config)  # again, now that no one else can write
        if launch.rank == 0 and (job := slurm_job_id()):
            write_text(run.job_path, job)
        from lit_ceq.training.fit import fit  # loads torch, so everything above is quick

        fit(config, run, launch)
    return run
