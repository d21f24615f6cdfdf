"""The manual's links, and the version that it describes."""

import re
import tomllib
from pathlib import Path

import kvexp

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", prose(page))]
    targets = [(page.name, page.parent / path if path else page, anchor) for page, path, anchor in links]
    broken = [link for link in targets if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
    assert links and broken == []


def test_the_package_and_the_changelog_have_one_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == kvexp.__version__
    assert re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == kvexp.__version__
