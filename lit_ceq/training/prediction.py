"""Class probabilities for image files."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from lit_ceq.data.decoding import decode_images
from lit_ceq.data.listing import list_images
from lit_ceq.data.split import pixels_to_rgb
from lit_ceq.models import Classifier
from lit_ceq.progress import Progress
from lit_ceq.training.predictor import predictor, scoring_batch_size, scoring_device


def prediction_rows(
    model: Classifier, path: Path, accelerator: str, batch_size: int | None = None
) -> Iterator[Sequence[object]]:
    """Yield a header, then each image's path, label and probabilities, a batch at a time."""
    assert model.input_size is not None
    device = scoring_device(accelerator)
    files, predict = list_images(path), predictor(model, device)
    batch_size = batch_size or scoring_batch_size(model, device)
    names, images = (file.name for file in files), decode_images(files, model.input_size)
    taken = {"path", "label"}
    yield ["path", "label", *(f"class {c}" if c in taken else c for c in model.classes)]
    with Progress("predicting", len(files)) as progress:
        while batch := list(islice(images, batch_size)):
            pixels = torch.from_numpy(np.stack(batch)).to(device)
            probabilities = predict(pixels_to_rgb(pixels)).softmax(1)
            for row in probabilities.tolist():
                label = model.classes[row.index(max(row))]
                yield [next(names), label, *(round(share, 7) for share in row)]
            progress.advance(len(batch))
