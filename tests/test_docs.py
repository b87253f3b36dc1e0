"""The manual's examples run, its links resolve, and its settings tables match the code."""

import doctest
import pkgutil
import re
from pathlib import Path

import pytest

from rsm_stream.cli.options import SETTINGS_TYPES, get_field_description, get_struct_fields
from rsm_stream.engine import classifier
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.models.common import similarities

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    page: page.read_text() for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if ">>> " in text], ids=lambda page: page.name)
def test_python_examples_run(page):
    assert not doctest.testfile(str(page), module_relative=False).failed


@pytest.mark.parametrize("module", [classifier, similarities])
def test_docstring_examples_run(module):
    failed_count, attempted_count = doctest.testmod(module)
    assert attempted_count > failed_count == 0


def test_example_events_are_accepted():
    lines = [line.encode() for text in PAGES.values() for line in re.findall(r'^\{"op".*', text, re.MULTILINE)]
    assert len(EventDecoder().decode_lines(lines).events) == len(lines) >= 5


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"(?s)```.*?```", "", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_link_targets_and_anchors_exist():
    links = [
        ((page.parent / path).resolve() if path else page, anchor)
        for page, text in PAGES.items()
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
    ]
    assert links
    assert [target for target, _ in links if not target.exists()] == []
    assert [(target.name, anchor) for target, anchor in links if anchor and anchor not in get_anchors(target)] == []


def test_the_readme_lists_every_page():
    listed_paths = re.findall(r"\]\((docs/.+?)\)", PAGES[ROOT / "README.md"].partition("## Manual")[2])
    assert {ROOT / path for path in listed_paths} == set(ROOT.glob("docs/*.md"))


def test_every_setting_is_described():
    for field in (field for struct in SETTINGS_TYPES for field in get_struct_fields(struct)):
        if get_field_description(field).startswith("rsm-plain"):
            assert f"`{field.name}`" in PAGES[ROOT / "docs/models.md"]
        else:
            row_pattern = rf"\| `{field.name}` \| .* \| {re.escape(get_field_description(field))} \|"
            assert re.search(row_pattern, PAGES[ROOT / "docs/settings.md"]), field.name


def test_event_path_names_existing_functions():
    steps = re.findall(r"^\| \d+ \| `(.+?)` \| `(.+?)\.py` \|", PAGES[ROOT / "docs/architecture.md"], re.MULTILINE)
    assert steps
    for function_name, module_path in steps:
        module_name = f"rsm_stream.{module_path.replace('/', '.')}"
        assert pkgutil.resolve_name(f"{module_name}:{function_name}").__module__ == module_name
