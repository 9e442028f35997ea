"""The command that takes a model into production."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from lit_ceq.names import EXPORT_FORMATS, ExportFormat
from lit_ceq.progress import say


def export(
    run: Path,
    /,
    *,
    out: Annotated[Path | None, Parameter(validator=validators.Path(file_okay=False))] = None,
    formats: Annotated[tuple[ExportFormat, ...], Parameter(consume_multiple=True)] = EXPORT_FORMATS,
) -> None:
    """Write a run's best model as safetensors, ONNX and torch.export files, and test them.

    Args:
        run: A run folder or a checkpoint.
        out: The folder to write. By default RUN/export.
        formats: Write only these.
    """
    from lit_ceq import models

    model = models.load(run)
    folder = out or (run if run.is_dir() else run.parent) / "export"
    for path, error in models.export(model, folder, formats).items():
        say(f"Wrote {path}, whose logits are within {error:.1g} of the model's")
