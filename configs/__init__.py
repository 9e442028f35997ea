"""Presets, shipped as ``lit_ceq.configs``."""
