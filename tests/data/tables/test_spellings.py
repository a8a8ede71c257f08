"""A file as people save it gives the same dataset as a clean one, or a message that names the cause."""

import bz2
import gzip
import io
import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

import offrl

CLEAN = """user_id,date,heart_rate,city,insured,action,reward,terminated
7,2024-01-09,61.5,Köln,true,wait,0,false
7,2024-01-13,1200.25,Köln,true,call,-1.5,false
7,2024-02-01,70,São Paulo,true,wait,2,true
12,2024-01-02,0.125,Köln,false,call,0.5,false
12,2024-01-20,80,Köln,false,call,1,true
"""
FRAME = pd.read_csv(io.StringIO(CLEAN))
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
GERMAN = re.sub(r"(\d)\.(\d)", r"\1,\2", CLEAN.replace(",", ";"))


def dates(form):
    return FRAME.assign(date=pd.to_datetime(FRAME["date"]).dt.strftime(form)).iloc[::-1].to_csv(index=False)


def test_the_clean_file_holds_what_it_says(convert):
    data = convert(CLEAN)
    rows = data.transitions()
    assert rows["obs"]["numbers"].tolist() == [[61.5, 1], [1200.25, 1], [70, 1], [0.125, 0], [80, 0]]
    assert rows["obs"]["labels"].ravel().tolist() == [0, 0, 1, 0, 0]
    assert rows["next_obs"]["numbers"][:, 0].tolist() == [1200.25, 70, 70, 80, 80]
    assert (rows["action"].tolist(), rows["reward"].tolist()) == ([1, 0, 1, 0, 0], [0, -1.5, 2, 0.5, 1])
    assert (rows["terminated"].tolist(), rows["truncated"].any()) == ([0, 0, 1, 0, 1], False)
    assert offrl.info(data)["columns"]["features"][1]["labels"] == ("Köln", "São Paulo")


SPELLINGS = {
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200,25", "1.200,25"),
    "quoted thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "money": CLEAN.replace(",-1.5,", ",($1.50),").replace("0.125", "12.5%"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 1),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "header case and spaces": HEADER.replace("_", " ").title().replace(",", " , ") + "".join(ROWS),
    "title": 'Ward 3, all visits\n\n"Exported by",Ann,,,,,,\n' + CLEAN,
    "Excel's separator line": "sep=;\n" + GERMAN,
    "blank rows": HEADER + "\n,,,,,,,\n".join(ROWS) + "  \n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "quotes after spaces": CLEAN.replace(",wait", ', "wait"'),
    "two files joined": HEADER + "".join(ROWS[:3]) + HEADER + "".join(ROWS[3:]),
    "TRUE": CLEAN.replace("true", "TRUE").replace("false", "FALSE"),
    "yes": CLEAN.replace("true", "Yes").replace("false", "no"),
    "1": CLEAN.replace("true", "1").replace("false", "0"),
    "blank for no": CLEAN.replace("false\n", "\n"),
    "leading zeros": CLEAN.replace("\n7,", "\n007,").replace("\n12,", "\n012,"),
    "ids as floats": CLEAN.replace("\n7,", "\n7.0,", 1),
    "pandas' index": FRAME.to_csv(),
    "shuffled": FRAME.sample(frac=1, random_state=0).to_csv(index=False),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    **{
        form: dates(form)
        for form in ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%b %d, %Y", "%d-%b-%y", "%Y/%m/%d", "%Y%m%d"]
    },
    "zones": dates("%Y-%m-%dT%H:%M:%S+02:00"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_gives_the_same_dataset(convert, spelling):
    assert convert(SPELLINGS[spelling]).fingerprint == convert(CLEAN).fingerprint


def write_parts(path):
    for user, rows in FRAME.groupby("user_id"):
        (path / f"user_id={user}").mkdir(parents=True)
        rows.drop(columns="user_id").to_parquet(path / f"user_id={user}" / "part-0.parquet")
    (path / "_SUCCESS").touch()


def write_workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first", "please"])
    sheet = book.create_sheet("Visits")
    for row in [["Ward 3"], [], FRAME.columns, *FRAME.assign(date=pd.to_datetime(FRAME["date"])).to_numpy()]:
        sheet.append(list(row))
    book.save(path)


WRITERS = {
    "log.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "log.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "log.tsv.bz2": lambda path: FRAME.to_csv(path, sep="\t"),
    "log.parquet": lambda path: FRAME.astype({"city": "category", "date": "datetime64[s]"}).to_parquet(path),
    "parts": write_parts,
    "log.xlsx": write_workbook,
}


@pytest.mark.parametrize("name", WRITERS)
def test_another_format_gives_the_same_dataset(convert, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert convert(tmp_path / name).fingerprint == convert(CLEAN).fingerprint


@pytest.mark.parametrize(
    "frame", [FRAME, FRAME.astype(object), FRAME.set_index(["user_id", "date"]), FRAME.convert_dtypes()]
)
def test_a_dataframe_gives_the_same_dataset(convert, frame):
    assert convert(frame).fingerprint == convert(CLEAN).fingerprint


def test_lists_and_objects_are_features_in_every_form(convert):
    rows = [{"state": {"pos": [[t, 0.5]], "who": {"age": 3 * t}}, "action": t, "reward": 1} for t in (0, 1)]
    frame = pd.DataFrame(rows)
    flat = pd.DataFrame({"obs": [np.array([t, 0.5, 3 * t]) for t in (0, 1)], "action": [0, 1], "reward": 1})
    for source, name in [
        ("\n".join(map(json.dumps, rows)), "log.jsonl"),
        (frame, ""),
        (frame.to_parquet(), "log.parquet"),
        (frame.assign(state=frame["state"].map(json.dumps)).to_csv(), "log.csv"),
        (flat, ""),
        (flat.to_csv(), "log.csv"),  # as NumPy prints arrays, with no commas
    ]:
        assert convert(source, name, one_step=True).transitions()["obs"].tolist() == [[0, 0.5, 0], [1, 0.5, 3]]


def test_ids_that_differ_in_leading_zeros_stay_apart(convert):
    data = convert("episode,zip,action,reward\n7,01067,01,1\n007,10115,02,1\n", episode_end="terminated")
    columns = offrl.info(data)["columns"]
    assert (len(data.episodes), columns["choices"]) == (2, (("01",), ("02",)))
    assert columns["features"][0]["labels"] == ("01067", "10115")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("wait,2", "wait,"), r'row 4: column "reward" is empty.*--blank-reward 0.*--drop-incomplete'),
        (CLEAN.replace("61.5", "inf"), r'row 2: column "heart_rate" is infinite'),
        ("Title\n" + HEADER + " \n\n" + "".join(ROWS).replace(",70,", ",high,"), r'row 7: .* is "high".*--categorical'),
        (CLEAN.replace("wait,2", ",2"), r'row 4: column "action" is empty'),
        (CLEAN.replace("call,-1.5", ","), "row 3: the action is empty in mid-episode"),
        (CLEAN.replace("-1.5,false", "-1.5,"), r'row 3: column "terminated" is empty'),
        (CLEAN.replace("-1.5,false", "-1.5,maybe"), r'row 3: column "terminated" is "maybe"'),
        (CLEAN.replace("\n12,", "\n,", 1), r'row 5: column "user_id" is empty'),
        (CLEAN + "Total,2\n", "row 7 has 2 cells, and the header has 8"),
        (CLEAN.replace("city", "reward"), '"reward" is the name of two columns'),
        (CLEAN.replace("action", "offer"), 'no column named like the action. Pass --action with one of "user_id"'),
        (
            dates("%d/%m/%Y").replace("13/", "12/").replace("20/", "11/"),
            "day and month cannot be told apart. Pass --date-format",
        ),
        (dates("%d/%m/%Y").replace("20/01", "01/20"), "day and month unlike other rows"),
        ("user;x;action;reward;terminated\n1;1.234;0;1;1\n", '"1.234" in column "x" may be a fraction or thousands'),
        (GERMAN.replace("61,5", "61.5"), "Use one decimal mark"),
        ("x,action,reward\n" + "".join(f"{n} kg,0,1\n" for n in range(20)), 'amounts with units, such as "0 kg"'),
        ('x,action,reward\n"[1, 2]",0,1\n"[1, 2]",0,1\n[1],0,1\n', "row 4: .* other lists have 2 numbers"),
        ("<!DOCTYPE html><html>", "is a web page"),
        (gzip.compress(CLEAN.encode())[:-20], "Cannot read .*log.csv"),
        (b"", "is empty"),
        (HEADER, "has no rows"),
        (HEADER.strip(), "has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_read_is_named_and_nothing_is_left(convert, tmp_path, content, message):
    with pytest.raises(offrl.OffrlError, match=message):
        convert(content)
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_options_settle_what_is_ambiguous(convert):
    assert convert("x;action;reward\n1.234;0;1\n", one_step=True, decimal=",").transitions()["obs"].item() == 1234
    text = "user,date,x,action,reward\n1,01/02/2024,5,0,1\n1,02/01/2024,6,0,1\n"
    for form, order in [("%d/%m/%Y", [6, 5]), ("%m/%d/%Y", [5, 6])]:
        assert convert(text, date_format=form, episode_end="terminated").transitions()["obs"].ravel().tolist() == order
    data = convert("x,action,reward\n1,はい,1\n".encode("shift_jis"), one_step=True, encoding="shift_jis")
    assert offrl.info(data)["columns"]["choices"] == (("はい",),)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.jsonl", '{"x": 1}\n{"x": \n', "row 2 is not valid JSON"),
        ("log.jsonl", '{"a":' * 100_000, "nested more than 16"),
        ("log.jsonl", '{"a":' * 30 + "1" + "}" * 30, "levels of nesting"),
        ("log.jsonl", '{"a":' + "[" * 30 + "1" + "]" * 30 + "}", "levels of nesting"),
        ("log.json", '{"type": "SampleBatch", "obs": "BCJNGGhA", "rewards": [1]}', "pickle, which offrl never loads"),
        ("log.csv", "x," * 30_000 + "\n", "columns, and offrl takes at most 20,000"),
        ("log.csv", "x,action,reward\n" + "".join(f"id{n},0,1\n" for n in range(30_001)), "over 30,000 labels"),
        ("log.parquet", FRAME.to_parquet()[:-50], "Cannot read .*log.parquet"),
        ("log.xlsx", CLEAN, "Cannot read .*log.xlsx"),
        ("log.docx", CLEAN, "not a dataset or a table"),
    ],
    ids=range(10),
)
def test_broken_and_oversized_files_are_refused(convert, name, content, message):
    with pytest.raises(offrl.OffrlError, match=message):
        convert(content, name, one_step=True)


def test_labels_that_look_alike_are_pointed_out(convert):
    notes = offrl.info(convert(CLEAN.replace("wait", "Wait.", 1)))["reading"]["notes"]
    assert "\"action\" has both 'Wait.' and 'wait'. They are kept apart." in notes


@pytest.mark.parametrize("late", ["0.5,a", " 0.50 ,a", "50%,a", '0.5,"a' + "\n" * 400 + '"', "oops,a"])
def test_a_long_file_is_read_by_the_same_rules_to_its_end(convert, monkeypatch, late):
    monkeypatch.setattr("offrl.data.schema.limits.BLOCK_BYTES", 4000)
    rows = [f"{n}.25,a,0,1\n" for n in range(400)]
    text = "x,kind,action,reward\n" + "".join(rows[:300]) + f" \n{late},0,1\n" + "".join(rows[300:])
    if late.startswith("oops"):
        with pytest.raises(offrl.OffrlError, match='row 303: column "x" is "oops"'):
            convert(text, one_step=True)
    else:
        found = convert(text, one_step=True).transitions()["obs"]["numbers"].ravel()
        assert found.tolist() == np.insert(np.arange(400) + 0.25, 300, 0.5).tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_encoding_is_found_wherever_the_first_bytes_end(encoding, convert, monkeypatch):
    content = ("season,action,reward\n" + "café été,1,1\n" * 40).encode(encoding)
    for size in range(200, 232, 2):
        monkeypatch.setattr("offrl.data.tables.readers.text.HEAD_BYTES", size)
        columns = offrl.info(convert(content, one_step=True))["columns"]
        assert list(columns["features"][0]["labels"]) == ["café été"]


@pytest.mark.parametrize(
    ("encoding", "said"),
    [
        ("utf-8", []),
        ("utf-8-sig", []),
        ("utf-16", ["UTF-16"]),
        ("utf-16-le", ["UTF-16"]),
        ("cp1252", ["Windows-1252"]),
    ],
)
def test_an_encoding_that_is_not_utf8_is_named_unless_the_caller_named_it(convert, encoding, said):
    for asked, expected in [(None, said), (encoding, [])]:
        notes = offrl.info(convert(CLEAN.encode(encoding), encoding=asked))["reading"]["notes"]
        assert re.findall(r"read as (\S+)\. If letters look wrong, pass --encoding", str(notes)) == expected


def test_utf8_that_would_be_tidier_as_windows_1252_is_still_utf8(convert):
    data = convert("x,action,reward\n1,aЖb,1\n", one_step=True)
    assert offrl.info(data)["columns"]["choices"] == (("aЖb",),)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"eps_id": [0], "rewards": 5}, "row 1: the columns of this batch differ in length"),
        ({"type": "MultiAgentBatch", "policy_batches": [1]}, 'row 1: "policy_batches" must hold'),
        ({"type": "MultiAgentBatch", "policy_batches": {"only": 1}}, 'row 1: "policy_batches" must hold'),
    ],
)
def test_a_malformed_rllib_batch_is_named(line, message, convert):
    with pytest.raises(offrl.OffrlError, match=message):
        convert(json.dumps(line), "log.jsonl")
