import re
from inspect import Parameter, isclass
from pathlib import Path

import mmdet
import pytest

from scripts.reference_pages import pages

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob('*.md'), *ROOT.glob('docs/*.md'), *ROOT.glob('configs/*/*.md')])
API_ENTRIES = [entry for entries in pages.collect_api_entries().values() for entry in entries]


def test_api_page_matches_docstrings():
    actual = (ROOT / 'docs/api.md').read_text(encoding='utf-8')
    assert actual == pages.render_api_page(), 'run `make docs`'


@pytest.mark.skipif(mmdet.__version__ != '3.3.0', reason='the page lists the heads of 3.3.0')
def test_patches_page_matches_table():
    actual = (ROOT / 'docs/patches.md').read_text(encoding='utf-8')
    assert actual == pages.render_patches_page(), 'run `make docs`'


@pytest.mark.parametrize('entry', API_ENTRIES, ids=lambda entry: entry.name)
def test_public_docstring_describes_parameters_and_result(entry):
    sections = {section.kind.value: section.value for section in entry.sections}
    items = sections.get('parameters') or sections.get('attributes', [])
    documented_names = {item.name for item in items}
    assert 'text' in sections and documented_names
    assert isclass(entry.member) or 'returns' in sections
    # An inherited constructor is documented by the base class.
    if not isclass(entry.member) or vars(entry.member).keys() & {'__init__', '__new__'}:
        variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
        names = {item.name for item in entry.parameters if item.kind not in variadic}
        assert names <= documented_names


def list_anchors(page):
    headings = re.findall(r'(?m)^#+ (.*)', page.read_text(encoding='utf-8'))
    return [re.sub(r'[^\w -]', '', heading).lower().replace(' ', '-') for heading in headings]


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_links_resolve(page):
    for link in re.findall(r'\]\((?!https?:)([^)\s]+)\)', page.read_text(encoding='utf-8')):
        path, _, anchor = link.partition('#')
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link
