"""Whole classifiers: creating, loading, and speeding them up."""

from lit_ceq.models.checkpoint import load
from lit_ceq.models.classifier import Classifier, create_model
from lit_ceq.models.inference import for_inference

__all__ = ["Classifier", "create_model", "for_inference", "load"]
