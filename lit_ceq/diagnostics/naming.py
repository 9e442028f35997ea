"""What a color-naming model answers. Colors are (..., 3) tensors of RGB in [0, 1]."""

import numpy as np
import torch
from torch import Tensor

from lit_ceq.color import hsv_to_rgb, rgb_to_hsv
from lit_ceq.color.encodings import rgb_to_lab
from lit_ceq.data.split import Split, to_rgb
from lit_ceq.models import Classifier
from lit_ceq.training.predictor import predictor

MAX_COLORS = 3000  # they are compared pair by pair
COLORS_AT_ONCE = 4096
NEIGHBORS = 5
CUBE_LEVELS = 32


class Naming:
    """A model, and up to ``MAX_COLORS`` of a split's ``colors`` with ``labels`` and ``answers``."""

    def __init__(self, model: Classifier, split: Split) -> None:
        self.names, self.total = model.classes, len(split)
        self._predict = predictor(model, torch.device("cpu"))
        batch = split[np.random.default_rng(0).permutation(len(split))[:MAX_COLORS]]
        self.colors, self.labels = to_rgb(batch).mean((2, 3)), batch["labels"]
        self.answers = self.name(self.colors)

    @property
    def sample(self) -> str:
        count = len(self.labels)
        return f"{count:,}{f' of {self.total:,}' * (count < self.total)} held-out colors"

    def name(self, colors: Tensor) -> Tensor:
        parts = colors.reshape(-1, 3, 1, 1).split(COLORS_AT_ONCE)
        return torch.cat([self._predict(part).argmax(1) for part in parts]).view(colors.shape[:-1])

    def commonest(self, count: int) -> list[int]:
        """Return the numbers of the ``count`` names that the split has most of, in class order."""
        frequency = self.labels.bincount(minlength=len(self.names))
        return sorted(frequency.argsort(descending=True, stable=True)[:count].tolist())

    def mean_colors(self, labels: list[int]) -> list[Tensor | None]:
        """Average all the colors that the model gives each name, if it ever does.

        The color that it is surest of would be the farthest from other names, not a typical one.
        """
        levels = torch.linspace(0, 1, CUBE_LEVELS)
        cube = torch.cartesian_prod(levels, levels, levels)
        answers = self.name(cube)
        regions = [cube[answers == label] for label in labels]
        return [region.mean(0) if len(region) else None for region in regions]

    def central_color(self, label: int) -> Tensor | None:
        """Return the split's color of this name that is nearest to its others, in Lab."""
        colors = self.colors[self.labels == label]
        return colors[_distances(_lab(colors)).sum(1).argmin()] if len(colors) else None

    def neighbor_accuracy(self, with_hue: bool) -> float:
        """Name each color by a vote of the nearest other colors, and score that.

        A hue shift keeps only a color's largest and smallest channel, so they are all that a
        hue-invariant model can use. No exact bound would mean anything: on a finite sample,
        those two numbers are enough to memorize every label.
        """
        extremes = torch.stack(self.colors.aminmax(dim=1), dim=1)
        distances = _distances(_lab(self.colors) if with_hue else extremes)
        distances[_distances(self.colors) == 0] = torch.inf
        nearest = distances.topk(min(NEIGHBORS, len(distances)), largest=False)
        votes = torch.zeros(len(distances), len(self.names))
        votes.scatter_add_(1, self.labels[nearest.indices], 1 / (nearest.values + 1e-3))
        return self.accuracy(votes.argmax(1))

    def accuracy(self, answers: Tensor) -> float:
        return float((answers == self.labels).float().mean())


def from_hsv(hue: Tensor, saturation: Tensor | float, value: Tensor | float) -> Tensor:
    """The arguments broadcast, and hue is in turns."""
    channels = torch.broadcast_tensors(*map(torch.as_tensor, (hue, saturation, value)))
    return hsv_to_rgb(torch.stack(channels, dim=-1)[..., None, None])[..., 0, 0].clamp(0, 1)


def to_hsv(colors: Tensor) -> Tensor:
    return rgb_to_hsv(colors[..., None, None])[..., 0, 0]


def _lab(colors: Tensor) -> Tensor:
    return rgb_to_lab(colors[..., None, None])[..., 0, 0]


def _distances(points: Tensor) -> Tensor:
    return torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
