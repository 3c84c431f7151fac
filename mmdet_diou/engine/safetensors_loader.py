"""Adds ``.safetensors`` files, local or at an ``https`` URL, to mmengine's checkpoint loaders."""

from __future__ import annotations

from hashlib import sha256
from pathlib import Path

import torch
from mmengine.runner import CheckpointLoader


@CheckpointLoader.register_scheme(r'(?!.*://).*\.safetensors$')
def load_safetensors_file(path: str, map_location: object = None) -> dict[str, torch.Tensor]:
    """Load a local ``.safetensors`` file on the CPU. Older versions of ``torch.load`` cannot."""
    from safetensors.torch import load_file

    return load_file(Path(path).expanduser())


@CheckpointLoader.register_scheme(r'https://.*\.safetensors$')
def load_safetensors_url(url: str, map_location: object = None) -> dict[str, torch.Tensor]:
    """Download a ``.safetensors`` file into torch's hub cache, unless it is there, and load it.

    Args:
        url: The URL of the file.
        map_location: Ignored; the tensors are loaded on the CPU.

    Returns:
        The tensors by name.
    """
    # Model hubs give every model the same file name, so the cached copy is named after the URL.
    file_name = f'{sha256(url.encode()).hexdigest()[:16]}.safetensors'
    path = Path(torch.hub.get_dir(), 'checkpoints', file_name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    return load_safetensors_file(str(path))
