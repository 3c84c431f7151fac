"""What the reports of the commands share: charts, inline images, templates and their style."""

from __future__ import annotations

import base64
import io

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def create_template_environment(package: str) -> Environment:
    """Create an environment for the templates in ``package``, which can include ``report.css``.

    Values are escaped in ``.html`` templates.
    """
    loader = ChoiceLoader([PackageLoader(package, '.'), PackageLoader(__package__, '.')])
    return Environment(loader=loader, autoescape=select_autoescape(), undefined=StrictUndefined)


def create_chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Create a figure with one set of labeled axes and a grid."""
    figure = Figure(figsize=(5.2, 4), layout='constrained')
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color='0.9')
    return figure, axes


def render_png(figure: Figure, dpi: int = 110) -> bytes:
    """Render a figure as the content of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format='png', dpi=dpi)
    return buffer.getvalue()


def encode_data_uri(image: bytes, image_format: str = 'png') -> str:
    """Encode the content of an image file for the ``src`` of an HTML element."""
    return f'data:image/{image_format};base64,{base64.b64encode(image).decode()}'
