"""Data sources. Nothing here knows a model."""
