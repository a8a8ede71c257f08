"""Draws plots as inline SVG.

They hold numbers and fixed words only. Names and labels go in the HTML around them, where the browser wraps them and
has a font for any script.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from offrl.reports.markup import Html

# Okabe and Ito's palette for colour-blind readers, with wine and indigo for its yellow and black.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#332288")
GREY = "#59636e"
BINS = 30
LEAST_BIN_HEIGHT = 0.015  # as a share of the highest bin, so that one with a few outliers still shows
POINTS_PER_INCH = 72
# Margins, in inches. They are fixed, as fitting them would take most of the time.
TOP_MARGIN = 0.2
RIGHT_MARGIN = 0.25
BOTTOM_MARGIN = 0.45

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "offrl",  # the same input gives the same file
    "text.parse_math": False,
    "font.size": 10,
    "axes.edgecolor": "#c5ccd3",
    "axes.labelcolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 5),
    "grid.color": "#e8ebef",
    "xtick.color": "#c5ccd3",
    "xtick.labelcolor": GREY,
    "ytick.labelcolor": GREY,
    "ytick.left": False,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw in offrl's style, whatever the caller's is."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield


def chart(draw: Callable[[Figure], object], size: tuple[float, float], left: float = 0.6) -> Html:
    """Return what `draw` puts on a new figure. `size` and the `left` margin are in inches."""
    width, height = size
    svg = io.StringIO()
    with styled():
        figure = Figure(size)
        figure.subplots_adjust(
            left=left / width,
            bottom=BOTTOM_MARGIN / height,
            right=1 - RIGHT_MARGIN / width,
            top=1 - TOP_MARGIN / height,
        )
        draw(figure)
        figure.savefig(svg, format="svg", transparent=True)

    # The page has its own styles and fonts, and needs no header and no ids on groups.
    _, _, content = svg.getvalue().partition("</metadata>")
    content = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"|font-family: [^;"]*;?', "", content, flags=re.DOTALL)
    content = re.sub(r"\s+", " ", content.replace("xlink:href", "href"))
    return Html(f'<svg viewBox="0 0 {width * POINTS_PER_INCH:g} {height * POINTS_PER_INCH:g}">{content}')


def histogram(values: np.ndarray) -> Html:
    low = values.min()
    high = values.max()
    is_whole = bool((values == values.round()).all())
    if is_whole and high - low < 100 * BINS:  # bins that held unequally many whole numbers would look like a comb
        span = high - low + 1
        width = np.ceil(span / BINS)
        edges = low - 0.5 + width * np.arange(np.ceil(span / width) + 1)
    else:
        edges = np.linspace(low, high, BINS + 1)
    counts, _ = np.histogram(values, edges)
    heights = np.where(counts > 0, np.maximum(counts, LEAST_BIN_HEIGHT * counts.max()), 0)

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot()
        axes.stairs(heights, edges, fill=True, color=COLOURS[0])
        axes.set_yticks([])
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=is_whole))

    return chart(draw, (2.8, 1.6), left=0.25)
