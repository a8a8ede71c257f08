"""Shows how the values of actions and observations are spread, from a sample of a store's rows."""

import base64
import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
from PIL import Image

from offrl.data.schema import spaces
from offrl.data.schema.encoding import LABELS, NO_LABEL
from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.store.reader import Store
from offrl.reports.charts import histogram
from offrl.reports.markup import Html, card, join, note, number, tag

SAMPLE_ROWS = 50_000
MOST_CHARTS = 48  # for the observations, and again for the actions
MOST_BARS = 12
FEW_VALUES = 6  # numbers that take no more values than this get a bar each
PICTURES = 6
PICTURE_SIDE = 160  # in pixels, at most
SAMPLE_PIXELS = 2 << 20


def distribution(title: str, values: np.ndarray) -> Html:
    """Return a card with a bar for each of a few distinct values, or else with a histogram."""
    missing = np.isnan(values)
    gaps = note(f"{missing.mean():.1%} missing") if missing.any() else None
    if missing.all():
        return card(title, gaps)
    values = values[~missing].astype(np.float64)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= FEW_VALUES:
        labels = [f"{value:,.7g}" for value in distinct]
        if len(set(labels)) == len(labels):
            return card(title, _bars(list(zip(labels, counts, strict=True))), gaps)
    summary = f"{number(distinct[0])} to {number(distinct[-1])}, mean {number(values.mean())}"
    return card(title, histogram(values), note(summary), gaps)


def distributions(store: Store, part: str) -> Html:
    """Return a chart for each value of the part "obs" or "action", as far as there is room."""
    schema = store.header.schema
    names = Names(schema, part)
    rows = _sample_rows(store, SAMPLE_ROWS)
    sizes = {name: math.prod(spaces.shape_of(leaf)) for name, leaf in names.leaves.items()}
    images = {name for name, leaf in names.leaves.items() if spaces.is_image(leaf)}

    cards = []
    left_out = sum(sizes.values())
    for name, count in _share_out_charts(sizes | dict.fromkeys(images, 1)).items():
        leaf = names.leaves[name]
        if name in images:
            cards += _image_cards(store, name, spaces.shape_of(leaf))
            left_out -= sizes[name]
            continue
        has_ids = spaces.id_range(leaf) is not None
        for index, values in enumerate(_read(store, name, rows, count).T):
            title, labels = _title_and_labels(schema, names, name, index)
            cards.append(card(title, _id_bars(values, labels)) if has_ids else distribution(title, values))
        left_out -= count

    remarks = []
    if len(rows) < store.header.rows:
        remarks.append(f"From a random sample of {len(rows):,} transitions.")
    if left_out:
        remarks.append(f"Only the first values of each array are shown: {left_out:,} more are left out.")
    return join([note(" ".join(remarks)) if remarks else None, tag("div.cards", *cards)])


def _share_out_charts(sizes: Mapping[str, int]) -> Counter[str]:
    """Return how many charts each array gets. They take turns, so that a wide one does not crowd out the others."""
    turns = [name for turn in range(MOST_CHARTS) for name, size in sizes.items() if turn < size]
    return Counter(turns[:MOST_CHARTS])


def _sample_rows(store: Store, most: int) -> np.ndarray:
    """Return the sorted numbers of some random rows, which are the same each time."""
    rows = store.header.rows
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, most), replace=False))


def _read(store: Store, name: str, rows: np.ndarray, width: int) -> np.ndarray:
    """Read the first `width` values of each of the sorted `rows`, with one chunk in memory at a time."""
    chunks, places = np.divmod(rows, store.header.columns[name].chunk_rows)
    indices, starts = np.unique(chunks, return_index=True)
    parts = []
    for index, wanted in zip(indices.tolist(), np.split(places, starts[1:]), strict=True):
        chunk = store.chunk(name, index)
        parts.append(chunk.reshape(len(chunk), -1)[wanted, :width])
    return np.concatenate(parts)


def _title_and_labels(schema: Schema, names: Names, leaf: str, index: int) -> tuple[str, Mapping[int, str]]:
    """Return what a value is called, and what the log calls its ids."""
    encoding = schema.encoding
    name = names.name(leaf, index)
    if encoding and encoding.choices and leaf == "action":
        labels = [", ".join(map(str, choice)) for choice in encoding.choices]
        return ", ".join(field.name for field in encoding.actions), dict(enumerate(labels))
    if encoding and encoding.levels and leaf == "action":
        return name, dict(enumerate(map(str, encoding.levels[index])))
    if encoding and encoding.texts and leaf == LABELS:
        return name, dict(enumerate(encoding.texts[index].labels or ())) | {NO_LABEL: "(missing)"}
    if name.startswith(leaf):
        return unquote(name), {}  # a Dict's keys are escaped in column names
    return name, {}


def _id_bars(values: np.ndarray, labels: Mapping[int, str]) -> Html:
    """Draw a bar for each id. Of too many, the commonest keep theirs, and the rest share one."""
    ids, counts = np.unique(values.astype(np.int64), return_counts=True)
    names = [labels.get(each, str(each)) for each in ids.tolist()]
    if len(ids) <= MOST_BARS:
        return _bars(list(zip(names, counts, strict=True)))

    commonest = np.argsort(-counts, kind="stable")[: MOST_BARS - 1]
    others = (tag("i", f"{len(ids) - len(commonest):,} others"), len(values) - counts[commonest].sum())
    return _bars([*((names[place], counts[place]) for place in commonest), others])


def _bars(bars: Sequence[tuple[str, int]]) -> Html:
    """Draw a bar for each label and count, with its share of the total."""
    total = sum(count for _, count in bars)
    most = max(count for _, count in bars)
    cells = []
    for label, count in bars:
        share = f"{count / total:.1%}" if count >= total / 1000 else "<0.1%"
        cells += [tag("span", label), tag("span.bar", style=f"width:{count / most:.1%}"), tag("span.share", share)]
    return tag("div.bars", *cells)


def _image_cards(store: Store, name: str, shape: tuple[int, ...]) -> list[Html]:
    """Return a card with example images, and one with the distribution of their pixels."""
    size = math.prod(shape)
    pixels = _read(store, name, _sample_rows(store, max(SAMPLE_PIXELS // size, 1)), size)
    examples = _read(store, name, _sample_rows(store, PICTURES), size).reshape(-1, *shape)
    pictures = tag("div.pictures", *map(_picture, examples))
    return [card(f"{unquote(name)}: examples", pictures), distribution(f"{unquote(name)}: pixels", pixels.ravel())]


def _picture(pixels: np.ndarray) -> Html:
    """Show an image in colour if it has three channels, and otherwise the brightest of them at each pixel."""
    if pixels.ndim == 3:
        if pixels.shape[0] < pixels.shape[2]:  # channels come first
            pixels = np.moveaxis(pixels, 0, -1)
        if pixels.shape[2] != 3:
            pixels = pixels.max(axis=2)
    brightness = np.uint8(255 if pixels.max() <= 1 else 1)  # zeros and ones would otherwise all look black
    image = Image.fromarray(pixels.astype(np.uint8) * brightness)
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))

    png = io.BytesIO()
    image.save(png, "PNG")
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}", alt="An example")
