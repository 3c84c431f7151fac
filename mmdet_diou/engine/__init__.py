"""Additions to mmengine: an optimizer, a training loop and a checkpoint loader."""

from .lamb import Lamb
from .loops import TwoStageTrainLoop
from .safetensors_loader import load_safetensors_url

__all__ = ['Lamb', 'TwoStageTrainLoop', 'load_safetensors_url']
