"""Locates the configs that ship with the package."""

from pathlib import Path


def config_path(name: str) -> str:
    """Get the absolute path of a shipped config.

    In a config, use it as ``_base_ = [__import__('mmdet_diou').config_path(...)]``.

    Args:
        name: The path within ``configs/``, such as ``'diou/retinanet_r50_fpn_ciou_1x_coco.py'``.

    Returns:
        The absolute path.

    Raises:
        FileNotFoundError: If there is no such config. The message lists those that exist.
    """
    package = Path(__file__).parents[1]
    # The directory is inside the package in a wheel, and next to it in a checkout.
    directory = (
        package / 'configs' if (package / 'configs').is_dir() else package.parent / 'configs'
    )
    if not (directory / name).is_file():
        shipped = sorted(
            path.relative_to(directory).as_posix() for path in directory.glob('*/*.py')
        )
        raise FileNotFoundError(f'mmdet_diou has no config {name!r}; it has {", ".join(shipped)}')
    return str(directory / name)
