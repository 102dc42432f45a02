"""What the pages point to is there."""

import re

from manual_pages import PAGES, ROOT, anchors, links, prose, text_of


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} - {target for target, _ in links("README.md")} == set()


def test_every_named_file_of_the_repository_exists():
    pattern = r"(?<![\w/.])(?:benchmarks|docs|examples|recipes|tests)/[\w./-]*\w"
    named = {(page, path) for page in PAGES for path in re.findall(pattern, text_of(page))}
    assert named
    assert [(page, path) for page, path in named if not (ROOT / path).exists()] == []


def test_the_architecture_has_every_folder_of_the_package():
    folders = [each.parent.name for each in ROOT.glob("lightning_wse/*/__init__.py")]
    first_column = "".join(re.findall(r"^\|[^|]*", prose("docs/architecture.md"), re.MULTILINE))
    assert [name for name in folders if f"`{name}`" not in first_column] == []
