"""Commands that use a trained model."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from lit_ceq.errors import UserError
from lit_ceq.files import write_json
from lit_ceq.progress import say
from lit_ceq.report.scores import scores_table
from lit_ceq.report.spreadsheet import write_csv
from lit_ceq.runs.config import load_config
from lit_ceq.runs.folder import RunFolder

Accelerator = Literal["auto", "cpu", "cuda"]
OutputFile = Annotated[Path, Parameter(validator=validators.Path(dir_okay=False))]

# Other keys could move training images into a scored split.
EVALUATION_KEYS = ("data.root", "data.cache_dir", "data.hues.test_a", "data.hues.test_b")


def evaluate(
    run: Path, /, *data: str, out: OutputFile | None = None, accelerator: Accelerator = "auto"
) -> None:
    """Score a run's best model on its own splits, or on new labelled images.

    Args:
        run: A run folder.
        data: A folder or manifest of labelled images, and settings such as data.root=FOLDER.
        out: Also write every score to this JSON file.
        accelerator: Where to compute.
    """
    folder = RunFolder(run)
    if not folder.config_path.exists():
        raise UserError(f"{run} is not a run folder: it has no config.yaml.")
    overrides = [word for word in data if "=" in word and not Path(word).exists()]
    paths = [Path(word) for word in data if word not in overrides]
    if len(paths) > 1:
        raise UserError(f"Give one folder or manifest, not {len(paths)}.")
    if fixed := [word for word in overrides if word.partition("=")[0] not in EVALUATION_KEYS]:
        raise UserError(f"evaluate takes {', '.join(EVALUATION_KEYS)}, but not {fixed[0]}.")
    config = load_config(folder.config_path, overrides)
    from lit_ceq.training.rescoring import rescore

    results = rescore(folder, config, next(iter(paths), None), accelerator)
    print(scores_table(results["metrics"], results["subset"]).plain())
    if out is not None:
        write_json(out, results)


def predict(
    run: Path,
    path: Path,
    /,
    *,
    out: OutputFile,
    batch_size: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
    accelerator: Accelerator = "auto",
) -> None:
    """Write each image's label and class probabilities to a CSV file.

    Args:
        run: A run folder or a checkpoint.
        path: An image, a folder or a manifest.
        out: The file to write.
        batch_size: Images at a time. It does not change the result.
        accelerator: Where to compute.
    """
    if out.exists() and path.exists() and (out.samefile(path) or out.name == "manifest.csv"):
        raise UserError(f"--out would overwrite the input {out}.")
    from lit_ceq.models import load
    from lit_ceq.training.prediction import prediction_rows

    write_csv(out, prediction_rows(load(run), path, accelerator, batch_size))
    say(f"Wrote {out}")
