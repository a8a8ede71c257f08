"""Every row of a log is stored, or is named in the account, or causes a refusal."""

import json
import random

import pytest

import offrl

NAMES = ["episode", "x", "action", "reward", "terminated"]


def log(notes, place=5, delimiter=",", ending="\n", rows=20):
    """Row `index` has the feature `index + 0.5`, and a note at `place`."""
    table = [NAMES, *([index // 5, index + 0.5, index % 2, 1, int(index % 5 == 4)] for index in range(rows))]
    notes = ["note", *(notes.get(index, "ok") for index in range(rows))]
    lines = [[*row[:place], note, *row[place:]] for row, note in zip(table, notes, strict=True)]
    return "".join(delimiter.join(map(str, line)) + ending for line in lines)


@pytest.mark.parametrize(
    "text",
    [
        log({9: '"see above'}),
        log({9: '"see above'}, delimiter="\t", ending="\r"),
        log({9: '"see above', 10: 'pipe of 5"'}),
        log({9: '"see above', 14: '"quoted"'}, place=0, ending="\r\n"),
        log({9: '"', 10: '"'}, place=2, delimiter=";"),
    ],
    ids=range(5),
)
def test_a_stray_quote_is_refused_with_its_row(convert, text):
    with pytest.raises(offrl.OffrlError, match="row 11 has a quote that is not closed"):
        convert(text, ignore="note")


def test_a_stray_quote_in_the_header_is_refused(convert):
    with pytest.raises(offrl.OffrlError, match="row 1 has a quote that is not closed"):
        convert(log({3: '5"'}).replace("note", '"note'), obs="x")


@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize(
    "note", ["Dear Ann, Bo, Cy, Di, Ed, Flo,\nso, it, is, as, we, said", "[1, 2,\n3, 4, 5, 6, 7, 8]"]
)
def test_prose_and_lists_of_several_lines_are_one_cell(convert, note, place):
    data = convert(log({9: f'"{note}"'}, place), ignore="note")
    assert data.transitions()["obs"].ravel().tolist() == [index + 0.5 for index in range(20)]


def damaged_csv(rng, rows):
    """Return the text, and the feature that each row below the header has, or None if it is no row of data."""
    delimiter = rng.choice(",;\t")
    odd = ['"open', 'shut"', '"', '""', '"a ""b"" c"', f'"a{delimiter}b"', '"two\nlines"', '"\n\n"', "", "#", '"a" b']
    notes = {index: rng.choice(odd) for index in rng.sample(range(rows), rng.randrange(4))}
    header, *lines = log(notes, rng.randrange(6), delimiter, "\0", rows).split("\0")[:-1]
    lines = [(line, index + 0.5) for index, line in enumerate(lines)]
    for _ in range(rng.randrange(3)):
        at = rng.randrange(rows)
        line, x = lines[at]
        extra = [("", None), (" ", None), (delimiter * 5, None), (header, None), (line, x)]
        changed = [
            line + delimiter,
            line.rpartition(delimiter)[0],
            line.replace(f"{delimiter}1{delimiter}", delimiter * 2),
        ]
        lines[at : at + 1] = rng.choice([[new, (line, x)] for new in extra] * 2 + [[(new, x)] for new in changed])
    ending = rng.choice(["\n", "\r\n"])
    return ending.join([header, *(line for line, _ in lines)]) + rng.choice(["", ending]), [x for _, x in lines]


def damaged_json_lines(rng, rows):
    records = [dict(zip(NAMES, [0, index + 0.5, index % 2, 1, 0], strict=True)) for index in range(rows)]
    lines = [(json.dumps(record | {"note": "a\u2028b\n"}, ensure_ascii=False), record["x"]) for record in records]
    for _ in range(rng.randrange(3)):
        at = rng.randrange(rows)
        line, x = lines[at]
        extra = [("", None), ("{}", None), (line, x)]
        changed = [line[:-1], line + line, f"[{line}]", line.replace('"action"', '"other"')]
        lines[at : at + 1] = rng.choice([[new, (line, x)] for new in extra] * 2 + [[(new, x)] for new in changed])
    return "\n".join(line for line, _ in lines), [x for _, x in lines]


@pytest.mark.parametrize(
    ("damaged", "name", "first_row", "count"),
    [(damaged_csv, "log.csv", 2, 60), (damaged_json_lines, "log.jsonl", 1, 15)],
)
def test_every_row_is_stored_or_named_or_refused(convert, monkeypatch, damaged, name, first_row, count):
    converted = 0
    for seed in range(count):
        rng = random.Random(seed)
        monkeypatch.setattr("offrl.data.schema.limits.BLOCK_BYTES", rng.choice([2000, 1 << 23]))
        text, features = damaged(rng, rng.choice([10, 70]))
        try:
            data = convert(text, name, obs="x", one_step=True, decimal=".", drop_incomplete=rng.random() < 0.5)
        except offrl.OffrlError:
            continue
        converted += 1
        remarks = offrl.info(data)["reading"]["rows"]
        named = {row for remark in remarks if remark["dropped"] for row in remark["rows"]}
        expected = [x for row, x in enumerate(features, first_row) if x is not None and row not in named]
        assert data.transitions()["obs"].ravel().tolist() == expected, seed
    assert count / 3 < converted < count
