"""Hugging Face models by name, and their answers to texts and images. Mounted as `oarlock.hub`."""

from oarlock_hub._api import load, pipeline
from oarlock_hub._pipelines.base import Pipeline

__all__ = ["Pipeline", "load", "pipeline"]
