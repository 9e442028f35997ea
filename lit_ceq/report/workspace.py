"""A saved W&B workspace that compares experiments across seeds."""

from typing import Any

from lit_ceq.errors import UserError

CURVES = ("train/loss", "val/accuracy", "val/balanced_accuracy", "val/auroc", "images_per_second")
SPLITS = ("val", "id_val", "val_unseen", "test", "test_a", "test_b")


def comparison_workspace(entity: str, project: str) -> Any:
    """Group runs by experiment, with each curve as the mean and deviation over seeds."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as spaces
    except ImportError as error:
        raise UserError("This needs one more package: pip install wandb-workspaces") from error

    spread: dict[str, Any] = {"groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
    curves = [panels.LinePlot(title=name, x="step", y=[name], **spread) for name in CURVES]
    finals = [
        panels.BarPlot(title=name, metrics=[f"final/{split}/{name}" for split in SPLITS], **spread)
        for name in ("accuracy", "balanced_accuracy", "calibration_error")
    ]
    return spaces.Workspace(
        entity=entity,
        project=project,
        name="Experiments across seeds",
        sections=[
            spaces.Section(name="Final scores", panels=[*finals], is_open=True),
            spaces.Section(name="Training", panels=[*curves], is_open=True),
        ],
        runset_settings=spaces.RunsetSettings(groupby=[spaces.Metric("Group")]),
    )
