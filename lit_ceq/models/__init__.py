"""Whole classifiers: creating, loading, speeding up and exporting them."""

from lit_ceq.models.checkpoint import load
from lit_ceq.models.classifier import Classifier, create_model
from lit_ceq.models.exporting import export
from lit_ceq.models.inference import for_inference

__all__ = ["Classifier", "create_model", "export", "for_inference", "load"]
