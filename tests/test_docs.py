"""The manual's examples run, each page from top to bottom in an empty folder."""

import re
import shlex
from pathlib import Path

import pytest

from offrl.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/datasets.md",
    "docs/converting.md",
    "docs/other-tools.md",
    "docs/estimates.md",
    "docs/loader.md",
    "docs/training.md",
    "docs/learners.md",
    "docs/shipping.md",
    "docs/reports.md",
    "docs/agent.md",
    "docs/extending.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("datasets").symlink_to(ROOT / "datasets")
    text = re.sub(r"\b20_?000\b", "1500", (ROOT / page).read_text())  # the same steps, sooner
    names = {}
    for language, code in re.findall(r"```(sh|python|toml)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
        for line in code.splitlines():
            if language == "sh" and line.startswith("offrl "):
                main(shlex.split(line, comments=True)[1:])
    assert names or len(list(tmp_path.iterdir())) > 1, "the page has no example"


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("datasets/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
