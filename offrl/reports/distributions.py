"""How the values of actions and observations are spread, from a sample of a store's rows."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
from PIL import Image

from offrl.data.schema import spaces
from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.store.reader import Store
from offrl.reports.charts import histogram
from offrl.reports.markup import Html, card, join, note, number, tag

SAMPLE_ROWS = 50_000
MOST_CHARTS = 48  # for the observations, and again for the actions
MOST_BARS = 12
FEW_VALUES = 6  # numbers that take no more values than this get a bar each
PICTURES, PICTURE_SIDE, PIXEL_BYTES = 6, 160, 2 << 20


def distribution(title: str, values: np.ndarray) -> Html:
    values = values.astype(np.float64)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= FEW_VALUES and len(names := dict.fromkeys(f"{v:,.7g}" for v in distinct)) == len(distinct):
        return card(title, _bars(list(zip(names, counts, strict=True))))
    summary = f"{number(distinct[0])} to {number(distinct[-1])}, mean {number(values.mean())}"
    return card(title, histogram(values), note(summary))


def distributions(store: Store, part: str) -> Html:
    """A chart for each value of "obs" or "action", as far as there is room."""
    schema = store.header.schema
    names, rows, cards = Names(schema, part), _some_rows(store, SAMPLE_ROWS), []
    sizes = {name: math.prod(spaces.shape_of(leaf)) for name, leaf in names.leaves.items()}
    images = {name for name, leaf in names.leaves.items() if spaces.is_image(leaf)}
    shown = _shares(sizes | dict.fromkeys(images, 1))
    for name, count in shown.items():
        if name in images:
            cards += _image_cards(store, name, spaces.shape_of(names.leaves[name]))
            continue
        for index, values in enumerate(_read(store, name, rows, count).T):
            title, labels = _named(schema, names, name, index)
            has_ids = spaces.id_range(names.leaves[name]) is not None
            cards.append(card(title, _id_bars(values, labels)) if has_ids else distribution(title, values))
    remarks = []
    if len(rows) < store.header.rows:
        remarks.append(f"From a random sample of {len(rows):,} transitions.")
    if hidden := sum(size - shown.get(name, 0) for name, size in sizes.items() if name not in images & shown.keys()):
        remarks.append(f"Only the first values of each array are shown: {hidden:,} more are left out.")
    return join([note(" ".join(remarks)) if remarks else None, tag("div.cards", *cards)])


def _shares(sizes: Mapping[str, int]) -> dict[str, int]:
    """Deal the charts out in turn, so that one wide array does not crowd out the others."""
    turns = [name for turn in range(MOST_CHARTS) for name, size in sizes.items() if turn < size][:MOST_CHARTS]
    return {name: turns.count(name) for name in dict.fromkeys(turns)}


def _some_rows(store: Store, most: int) -> np.ndarray:
    rows = store.header.rows
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, most), replace=False))


def _read(store: Store, name: str, rows: np.ndarray, width: int) -> np.ndarray:
    """The first `width` values of each of the sorted `rows`, with one chunk in memory at a time."""
    chunks, places = np.divmod(rows, store.header.columns[name].chunk_rows)
    indices, starts = np.unique(chunks, return_index=True)
    parts = []
    for index, wanted in zip(indices.tolist(), np.split(places, starts[1:]), strict=True):
        chunk = store.chunk(name, index)
        parts.append(chunk.reshape(len(chunk), -1)[wanted, :width])
    return np.concatenate(parts)


def _named(schema: Schema, names: Names, leaf: str, index: int) -> tuple[str, Sequence[str]]:
    """What a value is called, and what the log calls its ids."""
    encoding, name = schema.encoding, names.name(leaf, index)
    if encoding and encoding.choices and leaf == "action":
        labels = [", ".join(map(str, choice)) for choice in encoding.choices]
        return ", ".join(field.name for field in encoding.actions), labels
    if encoding and encoding.texts and leaf == "obs/labels":
        return name, encoding.texts[index].labels or ()
    return (unquote(name) if name.startswith(leaf) else name), ()  # a Dict's keys are escaped in column names


def _id_bars(values: np.ndarray, labels: Sequence[str]) -> Html:
    ids, counts = np.unique(values.astype(np.int64), return_counts=True)
    kept = np.arange(len(ids)) if len(ids) <= MOST_BARS else np.argsort(-counts, kind="stable")[: MOST_BARS - 1]
    bars = [(labels[ids[i]] if 0 <= ids[i] < len(labels) else str(ids[i]), counts[i]) for i in kept]
    others = [(tag("i", f"{len(ids) - len(kept):,} others"), len(values) - counts[kept].sum())]
    return _bars(bars + others * (len(kept) < len(ids)))


def _bars(bars: Sequence[tuple[str, int]]) -> Html:
    total, most = sum(count for _, count in bars), max(count for _, count in bars)
    cells = []
    for label, count in bars:
        share = f"{count / total:.1%}" if count >= total / 1000 else "<0.1%"
        cells += [tag("span", label), tag("span.bar", style=f"width:{count / most:.1%}"), tag("span.share", share)]
    return tag("div.bars", *cells)


def _image_cards(store: Store, name: str, shape: tuple[int, ...]) -> list[Html]:
    size = math.prod(shape)
    pixels = _read(store, name, _some_rows(store, max(PIXEL_BYTES // size, 1)), size)
    examples = _read(store, name, _some_rows(store, PICTURES), size).reshape(-1, *shape)
    pictures = tag("div.pictures", *(_picture(example) for example in examples))
    return [card(f"{unquote(name)}: examples", pictures), distribution(f"{unquote(name)}: pixels", pixels.ravel())]


def _picture(pixels: np.ndarray) -> Html:
    """In colour if it has three channels, and otherwise the brightest of them at each pixel."""
    if pixels.ndim == 3:
        pixels = np.moveaxis(pixels, 0, -1) if pixels.shape[0] < pixels.shape[2] else pixels
        pixels = pixels if pixels.shape[2] == 3 else pixels.max(axis=2)
    image = Image.fromarray(pixels.astype(np.uint8) * np.uint8(255 if pixels.max() <= 1 else 1))
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    image.save(content := io.BytesIO(), "PNG")
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}", alt="An example")
