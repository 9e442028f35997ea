"""The diagnostics that ``lit-ceq evaluate`` stores."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lit_ceq.data.listing import find_labelled, list_labelled
from lit_ceq.data.split import Split, to_rgb
from lit_ceq.diagnostics import cues, lifting, lifting_figures
from lit_ceq.diagnostics.conflict import conflicts, count_answers
from lit_ceq.diagnostics.masks import match_masks, read_masks
from lit_ceq.diagnostics.running import accuracy
from lit_ceq.diagnostics.sampling import draw
from lit_ceq.diagnostics.shifts import hue_embedding, shift_accuracy
from lit_ceq.errors import UserError, unknown
from lit_ceq.models import Classifier, for_inference
from lit_ceq.progress import say
from lit_ceq.report.plots import render
from lit_ceq.report.stored import Diagnostics, Picture, Weights, write_diagnostics
from lit_ceq.runs.folder import RunFolder
from lit_ceq.training.rescoring import Evaluation

# Data like the training data comes first, so that a probe's change is the only one.
PREFERRED_SPLITS = ("id_val", "val", "test")
# The count depends on the images alone, so that models on the same data share a sample.
SAMPLE_PIXELS, FEWEST_SAMPLES, MOST_SAMPLES = 1 << 19, 32, 256
EMBEDDED_IMAGES = 12
TRACED_IMAGES = 4


@dataclass(frozen=True)
class Options:
    split: str | None = None
    samples: int | None = None
    masks: Path | None = None
    cue_conflict: Path | None = None


class Suite:
    """Creating it checks the options, which is quick and so comes before any scoring."""

    def __init__(self, evaluation: Evaluation, options: Options) -> None:
        self.evaluation, self.options, splits = evaluation, options, evaluation.splits
        self.name = options.split or next(n for n in (*PREFERRED_SPLITS, *splits) if n in splits)
        if self.name not in splits:
            raise unknown("split", self.name, splits)
        self.split: Split = splits[self.name]
        if evaluation.names_colors and (options.masks or options.cue_conflict or options.samples):
            raise UserError("--masks, --cue-conflict and --samples are for images, not colors.")
        folder = options.cue_conflict
        self.conflicts = None if folder is None else conflicts(folder, evaluation.model.classes)
        self.positions, self.masks = self._sample()

    def run(self, device: torch.device) -> Diagnostics:
        model, origin = self.evaluation.model, self.evaluation.origin
        if self.evaluation.names_colors:
            from lit_ceq.diagnostics.color_names import naming_figures

            figures = naming_figures(model, self.split)
            return Diagnostics(
                self.name, origin, len(self.split), pictures=_pictures(figures, False)
            )

        batch = self.split[self.positions]
        images, labels = to_rgb(batch), batch["labels"]
        say(f"Diagnosing on {len(images)} images of {self.name}")
        model = for_inference(model).to(device)
        name = self.name if self.masks is None else f"the masked images in {self.name}"
        found = Diagnostics(name, origin, len(images), shift_accuracy(model, images, labels))
        found.embedding = hue_embedding(model, images[:EMBEDDED_IMAGES], labels[:EMBEDDED_IMAGES])
        found.pictures = _group_pictures(model, images)
        if min(images.shape[2:]) >= cues.PATCH_GRID:
            probes = cues.cue_images(images, self.masks)
            found.probes = {cue: accuracy(model, each, labels) for cue, each in probes.items()}
            examples = {cue.replace("_", " "): each[0] for cue, each in probes.items()}
            found.pictures += _pictures({"Cue probes": lifting_figures.plot_images(examples)}, True)
        if self.conflicts and (folder := self.options.cue_conflict):
            found.shape_bias = count_answers(model, self.conflicts, model.classes)
            found.conflict_folder = folder.resolve().name
        return found

    def _sample(self) -> tuple[np.ndarray, Tensor | None]:
        _, height, width, _ = self.split.images.shape
        usual = min(max(SAMPLE_PIXELS // (height * width), FEWEST_SAMPLES), MOST_SAMPLES)
        count, folder = self.options.samples or usual, self.options.masks
        if folder is None:
            return draw(self.split.labels, count), None
        if self.evaluation.files_at is None:
            raise UserError("--masks needs images from a folder or a manifest, to match by name.")
        files, _ = list_labelled(find_labelled(self.evaluation.files_at))
        masks, rows = match_masks(folder, files), self.split.rows
        masked = np.flatnonzero(np.isin(rows, list(masks)))
        if not len(masked):
            raise UserError(
                f"{folder} has no mask for any image in {self.name}. The mask of "
                f"{files[rows[0]].name} would have the same path there, in any image format."
            )
        positions = masked[draw(self.split.labels[masked], count)]
        return positions, read_masks([masks[row] for row in rows[positions]], (height, width))


def store(run: RunFolder, diagnostics: Diagnostics, weights: Weights) -> None:
    """Scoring someone else's run is fine, so a folder that cannot be written is no error."""
    try:
        write_diagnostics(run, diagnostics, weights)
    except UserError as error:
        say(f"Warning: the diagnostics are not stored. {error}")
    else:
        say(f"Wrote {run.diagnostics_index.parent}, which lit-ceq report shows")


def _group_pictures(model: Classifier, images: Tensor) -> list[Picture]:
    if not lifting.color_factors(model.group):
        return []
    errors = lifting.feature_errors(model, images[:TRACED_IMAGES])
    numbers = {"Error along the group axis": lifting_figures.plot_feature_errors(errors)}
    examples = {
        "Feature maps as the input shifts": lifting_figures.plot_feature_maps(model, images[0]),
        "Lifted copies": lifting_figures.plot_lifted_copies(model, images[0]),
    }
    return [*_pictures(numbers, False), *_pictures(examples, True)]


def _pictures(figures: dict[str, Figure], shows_images: bool) -> list[Picture]:
    return [Picture(title, render(f, "png"), shows_images) for title, f in figures.items()]
