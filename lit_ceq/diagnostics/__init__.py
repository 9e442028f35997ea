"""What a model does with color. See docs/diagnostics.md.

A model is any module from RGB in [0, 1], (batch, 3, height, width), to logits. It runs in eval
mode on its own device, and is left as it was. Figures save with ``savefig``, as PNG or PDF.
"""

from lit_ceq.diagnostics.conflict import shape_bias
from lit_ceq.diagnostics.cues import cue_accuracy
from lit_ceq.diagnostics.lifting import feature_errors
from lit_ceq.diagnostics.lifting_figures import (
    plot_feature_errors,
    plot_feature_maps,
    plot_lifted_copies,
)
from lit_ceq.diagnostics.sampling import sample
from lit_ceq.diagnostics.shifts import hue_embedding, shift_accuracy
from lit_ceq.report.plots import plot_embeddings, plot_probes, plot_shifts

__all__ = [
    "cue_accuracy",
    "feature_errors",
    "hue_embedding",
    "plot_embeddings",
    "plot_feature_errors",
    "plot_feature_maps",
    "plot_lifted_copies",
    "plot_probes",
    "plot_shifts",
    "sample",
    "shape_bias",
    "shift_accuracy",
]
