"""The manual names only what exists."""

import ast
import pkgutil
import re

import pytest
from running import REPOSITORY

import mtgrpo_jax
from docs.settings import page
from mtgrpo_jax.cli import COMMANDS
from mtgrpo_jax.config import settings

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def test_the_reference_of_settings_is_current():
    assert (REPOSITORY / "docs" / "settings.md").read_text() == "\n".join(page()) + "\n"


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere_and_flags_are_settings(path):
    text = path.read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", text, flags=re.S)):
        target = path.parent / file if file else path
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    assert set(re.findall(r"--config\.([a-z_]+\.[a-z_0-9]+)", text)) - {"a.b"} <= dict(settings()).keys()


def imports(source):
    """Each as `module` or `module:name`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}:{alias.name}" for alias in node.names)


def public_names():
    """Those in api.md's table, each as `module:name`."""
    rows = re.findall(r"^\| `(mtgrpo_jax[\w.]*)` \|(.*?)\|", (REPOSITORY / "docs" / "api.md").read_text(), re.M)
    return {f"{module}:{name}" for module, names in rows for name in re.findall(r"`(.*?)`", names)}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_imports_and_dotted_names_resolve(path):
    text = path.read_text()
    statements = re.findall(r"(?:^ *|`)((?:from [\w.]+ )?import (?:\([^)]*\)|[\w., ]+))(?=$|`|#|;)", text, re.M)
    example_modules = {file.stem for file in (REPOSITORY / "examples").rglob("*.py")}  # the reader writes these
    for name in [*imports("\n".join(statements)), *re.findall(r"\bmtgrpo_jax(?:\.\w+)+", text)]:
        if name.partition(":")[0] not in example_modules:
            pkgutil.resolve_name(name.replace(":", "."))


def test_the_public_names_exist_and_include_all_that_the_package_exports():
    for name in public_names():
        pkgutil.resolve_name(name)
    assert {f"mtgrpo_jax:{name}" for name in mtgrpo_jax.__all__} <= public_names()


@pytest.mark.parametrize("folder", ["envs", "examples"])
def test_bundled_user_code_imports_only_public_names(folder):
    imported = {name for file in (REPOSITORY / folder).rglob("*.py") for name in imports(file.read_text())}
    ours = {name for name in imported if name.startswith("mtgrpo_jax")}
    assert ours and ours <= public_names()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_commands_exist(path):
    assert set(re.findall(r"\bmtgrpo ([a-z][\w-]*)", path.read_text())) <= COMMANDS.keys()
