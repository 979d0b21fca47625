import re

import pytest
from manual import PAGES, ROOT, prose_of


def links_of(page):
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    return [link for link in found if not re.match(r"\w+:", link)]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    file, _, anchor = link.partition("#")
    target = (page.parent / file).resolve() if file else page
    inside = target.is_relative_to(ROOT.resolve()) and target.exists()
    return inside and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_and_anchors_resolve(name):
    assert [link for link in links_of(PAGES[name]) if not resolves(link, PAGES[name])] == []


def test_the_changelogs_links_resolve():
    page = ROOT / "CHANGELOG.md"
    assert [link for link in links_of(page) if not resolves(link, page)] == []


def test_the_readme_leads_to_every_page():
    assert {f"docs/{name}.md" for name in PAGES if name != "README"} <= set(links_of(PAGES["README"]))
