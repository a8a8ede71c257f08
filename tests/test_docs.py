"""The manual's examples run, each page from top to bottom in an empty folder, and its links and references hold."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cluster import LoopbackCluster
from docs import reference
from offrl.cli import main

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"```(sh|python|toml)\n(.*?)```", re.DOTALL)
TESTED_ELSEWHERE = ("gpu.md", "formats.md")  # one needs a GPU, and the other's readers are checked value by value
PAGES = [page for page in MANUAL if EXAMPLE.search(page.read_text()) and page.name not in TESTED_ELSEWHERE]


@pytest.fixture
def cluster():
    with LoopbackCluster() as cluster:
        yield cluster


@pytest.mark.usefixtures("brief_improve")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("datasets").symlink_to(ROOT / "datasets")
    text = re.sub(r"\b20_?000\b", "1500", page.read_text())  # the same steps, sooner
    if "s3://my-bucket" in text:
        request.getfixturevalue("bucket")
    if "HEAD:6379" in text:
        text = text.replace("HEAD:6379", request.getfixturevalue("cluster").address)
    names = {}
    for language, code in EXAMPLE.findall(text):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True) or ["make"]
            assert program in ("offrl", "torchrun", "make"), f"nothing runs {line}"
            if program == "offrl":
                main(arguments)
            elif program == "torchrun":
                subprocess.run([sys.executable, "-P", ROOT / "tests/torchrun.py", *arguments], check=True, timeout=200)
    assert names or len(list(tmp_path.iterdir())) > 1, "the page has no example"


def test_links_lead_to_files_and_headings():
    for page in [*MANUAL, *ROOT.glob("datasets/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in MANUAL[1:] if f"docs/{page.name}" not in MANUAL[0].read_text()] == []


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_references_are_current(page):
    assert (ROOT / "docs" / page).read_text() == reference.PAGES[page](), "run `python docs/reference.py`"
