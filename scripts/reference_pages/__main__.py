"""Writes docs/api.md and docs/patches.md: ``python -m scripts.reference_pages``."""

from pathlib import Path

from .pages import render_api_page, render_patches_page


def main() -> None:
    """Write both pages."""
    docs_directory = Path(__file__).parents[2] / 'docs'
    (docs_directory / 'api.md').write_text(render_api_page(), encoding='utf-8')
    (docs_directory / 'patches.md').write_text(render_patches_page(), encoding='utf-8')


if __name__ == '__main__':
    main()
