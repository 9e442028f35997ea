"""The paper's figures of the group axis."""

import math
from collections.abc import Mapping
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from torch import Tensor, nn

from lit_ceq.diagnostics.lifting import (
    FeatureErrors,
    Motion,
    color_factors,
    lift_of,
    motions,
    moved_errors,
    trace,
)
from lit_ceq.nn.groups import Factor

MAX_COLUMNS = 7
MAX_COPIES = 27
CELL_INCHES = 1.0


def plot_lifted_copies(model: nn.Module, image: Tensor) -> Figure:
    """Show an image, (3, height, width), beside the copies that the network sees."""
    group, traced = lift_of(model).group, trace(model, image)
    colors, pictures = color_factors(group), {"input": image}
    if not traced.framed.allclose(image.float().cpu(), atol=1e-2):
        pictures["after the frame"] = traced.framed
    elements = list(
        product(*(range(f.order) if f in colors else [f.identity] for f in group.factors))
    )
    for element in elements[:: math.ceil(len(elements) / MAX_COPIES)]:
        steps = (
            step_name(f, k) for f, k in zip(group.factors, element, strict=True) if f in colors
        )
        pictures["\n".join(steps)] = traced.copies[element]
    return plot_images(pictures)


def plot_images(pictures: Mapping[str, Tensor]) -> Figure:
    columns, rows = min(len(pictures), MAX_COLUMNS), math.ceil(len(pictures) / MAX_COLUMNS)
    lines = max(title.count("\n") + 1 for title in pictures)
    size = (1.2 * CELL_INCHES * columns, (1.2 * CELL_INCHES + 0.17 * lines) * rows)
    figure = Figure(size, layout="constrained")
    for position, (title, picture) in enumerate(pictures.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        _show(axes, picture)
        axes.set_title(title, fontsize=9)
    return figure


def plot_feature_maps(model: nn.Module, image: Tensor) -> Figure:
    """Show one channel along the group axis, in a row per shift of the image."""
    moved = motions(model, image)
    columns = 1 + min(max(motion.factor.order for motion in moved), MAX_COLUMNS)
    heights = [1.15 * CELL_INCHES * len(motion.elements) + 0.4 for motion in moved]
    figure = Figure((CELL_INCHES * columns + 0.4, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(moved), squeeze=False, height_ratios=heights)
    for part, motion in zip(parts.flat, moved, strict=True):
        _draw_motion(part, motion, columns)
    return figure


def plot_feature_errors(errors: Mapping[str, FeatureErrors]) -> Figure:
    """Plot the result of ``feature_errors``."""
    figure = Figure((3.6 * len(errors), 2.9), layout="constrained")
    for position, (factor, elements, table) in enumerate(errors.values(), 1):
        axes = figure.add_subplot(1, len(errors), position)
        shown, values = _positions(factor), table.numpy()
        values = values[:, shown]
        top = max(np.nanmax(values), 0.1)
        axes.imshow(values, cmap="Oranges", vmin=0, vmax=1.5 * top, aspect="auto")
        for (row, column), error in np.ndenumerate(values):
            axes.text(column, row, _percent(error), ha="center", va="center", fontsize=8)
        axes.set_xticks(range(len(shown)), [_amount(factor, k) for k in shown], fontsize=8)
        axes.set_yticks(range(len(elements)), [_amount(factor, k) for k in elements], fontsize=8)
        axes.set(
            title=factor.kind, xlabel="Position on the group axis", ylabel="Shift of the input"
        )
    return figure


def step_name(factor: Factor, element: int) -> str:
    return f"{factor.kind} {_amount(factor, element)}"


def _draw_motion(part: SubFigure, motion: Motion, columns: int) -> None:
    factor, shown = motion.factor, _positions(motion.factor)
    errors = moved_errors(motion, motion.maps)
    # The channel that differs most between positions is the one whose movement shows.
    maps = motion.maps[:, :, motion.maps.var(1).sum((0, 2, 3)).argmax()]
    low, high = map(float, maps.aminmax())
    grid = part.add_gridspec(len(motion.elements), columns)
    for row, element in enumerate(motion.elements):
        axes = part.add_subplot(grid[row, 0])
        _show(axes, motion.images[row])
        axes.set_ylabel(step_name(factor, element), fontsize=9)
        axes.set_title("" if row else "input", fontsize=9)
        for column, position in enumerate(shown, 1):
            axes = part.add_subplot(grid[row, column])
            axes.imshow(maps[row, position].numpy(), cmap="magma", vmin=low, vmax=high)
            axes.set(xticks=[], yticks=[])
            axes.set_title("" if row else f"at {_amount(factor, position)}", fontsize=9)
            if element != factor.identity:
                error = float(errors[row, position])
                axes.set_xlabel(_percent(error, "error "), fontsize=8, labelpad=1)


def _positions(factor: Factor) -> list[int]:
    """Spread over the axis, so that both edges of a long window show."""
    return (
        np.linspace(0, factor.order - 1, min(factor.order, MAX_COLUMNS))
        .round()
        .astype(int)
        .tolist()
    )


def _amount(factor: Factor, element: int) -> str:
    steps = element - factor.identity
    if factor.kind == "hue":
        return f"{360 * steps / factor.order:.0f}°"
    return f"{steps:+d}" if steps else "0"


def _percent(error: float, prefix: str = "") -> str:
    return "enters" if math.isnan(error) else f"{prefix}{error:.1%}"


def _show(axes: Axes, image: Tensor) -> None:
    axes.imshow(image.detach().float().cpu().clamp(0, 1).permute(1, 2, 0).numpy())
    axes.set(xticks=[], yticks=[])
