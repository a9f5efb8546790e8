"""The docs' examples run, their links lead somewhere, and the generated page is current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import write_operators_page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks marked `python` run, in order. Those marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def sources():
    files = (file for folder in ("graph", "converters", "mil_lower") for file in (ROOT / folder).rglob("*"))
    files = (file for file in files if file.suffix in (".py", ".swift"))
    return [file.read_text(encoding="utf-8") for file in files]


def uses_torch(page):
    return any("import torch" in block for block in examples(page))


def with_examples():
    for page in filter(examples, PAGES):
        downloads = any("HuggingFaceTB/" in block for block in examples(page))
        yield pytest.param(
            page, id=page.name, marks=[pytest.mark.download] * downloads + [pytest.mark.torch] * uses_torch(page)
        )


@pytest.mark.parametrize("page", list(with_examples()))
def test_examples_run(page, tmp_path):
    hide = "" if uses_torch(page) else "import sys; sys.modules.update(torch=None, transformers=None)"
    code = "\n".join([hide, *examples(page)])
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_every_page_that_the_code_names_exists():
    named = {name for text in sources() for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="onnx for Python 3.10 lacks the newest opset")
def test_the_operators_page_is_current():
    stored = write_operators_page.PAGE.read_text(encoding="utf-8")
    assert stored == write_operators_page.page(), "run scripts/write_operators_page.py"


def test_every_rule_that_the_code_cites_is_documented():
    documented = set(re.findall(r"\b[A-DNV]\d+\b", (ROOT / "docs/coreml-rules.md").read_text(encoding="utf-8")))
    cited = {rule for text in sources() for rule in re.findall(r"[Rr]ules? ([A-DNV]\d+)", text)}
    assert cited and cited <= documented
