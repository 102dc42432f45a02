"""Each page's examples run, in order, in a folder that has only what the page takes for granted."""

import re

import pytest
from example_runs import NotRun, usual
from manual_pages import PAGES, examples, prose
from page_settings import SETTINGS, Setting


def setting_of(page):
    return SETTINGS.get(page, Setting())


def key_of(example):
    return next((key for key in setting_of(example.page).ways if key in example.text), None)


def way_of(example):
    return setting_of(example.page).ways.get(key_of(example)) or usual(example)


def runs(page):
    return any(not isinstance(way_of(each), NotRun) for each in examples(page))


def test_every_example_runs_or_has_a_reason_not_to():
    assert [each for page in PAGES for each in examples(page) if way_of(each) is None] == []
    assert [page for page in PAGES if "```" in prose(page)] == []


def test_no_setting_has_outlived_its_example():
    used = {(page, key_of(each)) for page in PAGES for each in examples(page)}
    assert {(page, key) for page, setting in SETTINGS.items() for key in setting.ways} - used == set()
    assert set(SETTINGS) - {page for page, _ in used} == set()


@pytest.mark.parametrize("page", [pytest.param(page, marks=setting_of(page).marks) for page in filter(runs, PAGES)])
def test_the_page_runs(page, capsys):
    setting, names = setting_of(page), {"__name__": "page"}
    for furnish in setting.files:
        furnish()
    exec(setting.before, names)
    for example in examples(page):
        way_of(example)(example, names)
    exec(setting.after, names)
    assert re.search(setting.prints, capsys.readouterr().out, re.MULTILINE)
