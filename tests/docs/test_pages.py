"""What the pages point to exists: links, commands, make targets and messages."""

import ast
import re

import pytest

from support import manual


def command_lines(program):
    """From every block that is not Python, whether or not a test runs it. `[--flag]` counts as `--flag`."""
    for block in manual.blocks(*manual.FILES):
        if block.language == "sh" or re.search(rf"(?m)^(\$ )?{program} ", block.text):
            text = re.sub(r"\[(--[^\]]+)\]", r"\1", block.text)
            yield from ((block, words[1:]) for words in manual.commands(text) if words[0] == program)


def mentions(program):
    for page in manual.PAGES:
        for span in manual.spans(manual.prose(page)):
            if span.startswith(f"{program} "):
                yield page, span.split()[1:]


def strings_of(node):
    """Text that code can print. An f-string has a NUL for each value, and docstrings are left out."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "\0" for part in node.values)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_of(child)


def test_the_readme_lists_every_page():
    listed = {manual.ROOT / link for link in manual.links(manual.section("README", "Manual"))}
    assert set(manual.PAGES.values()) - listed == {manual.PAGES["README"]}


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = manual.PAGES[page].parent / name if name else manual.PAGES[page]
        return target.exists() and (not anchor or anchor in manual.anchors(target.stem))

    assert [link for link in manual.links(manual.prose(page)) if not resolves(link)] == []


def test_every_command_line_passes_the_parser_and_overrides_real_keys():
    lines = list(command_lines("pbbackend"))
    assert {name for _, (name, *_) in lines} >= {"run", "report", "serve", "recover", "replay"}
    for block, (name, *words) in lines:
        try:
            given = manual.parsers()[name].make_context(name, words).params
        except Exception as error:
            pytest.fail(f"{block}: pbbackend {name}: {error!r}")
        for override in given.get("overrides") or ():
            assert override.partition("=")[0] in manual.config_defaults(), str(block)


def test_commands_and_flags_that_the_text_names_exist():
    named = list(mentions("pbbackend"))
    assert {name for _, (name, *_) in named} == set(manual.parsers())
    for page, (name, *words) in named:
        assert {word for word in words if word.startswith("-")} <= manual.flags(name), page


@pytest.mark.parametrize(
    ("name", "page", "heading"),
    [
        ("exec", "exec", "Options"),
        ("logs", "log-files", "Reading a log"),
        ("replay", "tracking", "Outages"),
        ("serve", "serving", "The command"),
        ("sweep", "sweeps", "Options"),
    ],
)
def test_the_section_on_a_command_has_its_flags_and_no_others(name, page, heading):
    spans = manual.spans(manual.section(page, heading))
    assert {span.split()[0] for span in spans if span.startswith("--")} == manual.flags(name)


def test_make_targets_exist():
    named = {words[0] for _, words in [*command_lines("make"), *mentions("make")]}
    assert {"demo", "test"} <= named <= set(re.findall(r"(?m)^([\w-]+):", (manual.ROOT / "Makefile").read_text()))


def test_every_message_under_troubleshooting_is_in_the_source():
    files = [*manual.ROOT.glob("pbbackend/**/*.py"), *manual.ROOT.glob("stub/*.py")]
    source = "\n".join(text for file in files for text in strings_of(ast.parse(file.read_text("utf-8"))))
    quoted = re.findall(r"\*\*`([^`]+)`\*\*", manual.read("troubleshooting"))
    assert len(quoted) > 20
    assert [text for text in quoted if not re.search(".+".join(map(re.escape, text.split("..."))), source)] == []
