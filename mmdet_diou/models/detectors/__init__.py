"""Detector types."""

from .retrofit import Retrofit

__all__ = ['Retrofit']
