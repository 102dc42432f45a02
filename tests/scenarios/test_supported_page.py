"""docs/supported.md claims nothing that the suite does not test."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_row_names_tests_that_exist():
    sources = "\n".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    existing = set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    page = (ROOT / "docs" / "supported.md").read_text()
    tables = re.findall(r"^\| Feature \| Status .*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    assert tables
    for row in "".join(tables).splitlines():
        feature, status, _, tests = (cell.strip() for cell in row.split("|")[1:-1])
        named = set(re.findall(r"`(\w+)`", tests))
        assert status in ("Works", "Limited", "Refused"), feature
        assert named, feature
        assert not named - existing, feature
