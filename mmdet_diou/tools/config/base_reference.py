"""Chooses how the new config names its ``_base_``."""

from __future__ import annotations

import os
import re
from pathlib import Path

from mmdet_diou.tools.errors import Reason, UsageError

from .loading import MMDET_CONFIG_DIRECTORY, get_mmdet_config_name


def get_base_reference(base_path: Path, output_path: Path | None) -> str:
    """Get the value of ``_base_`` with which a new config extends a file.

    Args:
        base_path: The path of the base config.
        output_path: The path of the new config, or ``None`` if it is unknown.

    Returns:
        An ``mmdet::`` name, a path relative to the new config, or an absolute path.

    Raises:
        UsageError: If MMEngine would take each possible path for the name of a package.
    """
    # MMEngine looks for the bases of a symbolic link next to the link, so it is not resolved.
    base_path = Path(os.path.abspath(base_path))
    mmdet_directory = MMDET_CONFIG_DIRECTORY.resolve()
    if base_path.resolve().is_relative_to(mmdet_directory) and any(
        map(base_path.is_relative_to, (MMDET_CONFIG_DIRECTORY, mmdet_directory))
    ):
        name = get_mmdet_config_name(base_path)
        # MMEngine rejects `mmdet::` before a directory name with a symbol in it, such as gn+ws.
        if re.match(r'\w+::\w+/', name):
            return name
    references = [base_path.as_posix()]
    # If the output is behind a link, a relative path would be valid for only one of its names.
    if output_path is not None and output_path.resolve() == Path(os.path.abspath(output_path)):
        output_directory = output_path.resolve().parent
        if output_directory.anchor == base_path.anchor:
            references.append(Path(os.path.relpath(base_path, output_directory)).as_posix())
        # If both configs are under the working directory, a relative path keeps it relocatable.
        if all(path.is_relative_to(Path.cwd().resolve()) for path in (base_path, output_directory)):
            references.reverse()
    for reference in references:
        if '::' not in reference:
            return reference
    raise UsageError(
        Reason.INVALID_ARGUMENT,
        f"the path of config {base_path} contains '::', which `_base_` reserves for packages; "
        'rename it, or set --output to a file in the same directory',
    )
