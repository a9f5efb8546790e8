"""PyTorch's private names stand in one file, so that a new release of it is quick to follow."""

import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "converters"
PRIVATE = re.compile(
    r"(?<!`)\btorch(\.\w+)*\.(_(?!_|check\b)|experimental)|^from torch\S* import .*\b_|\.(_schema|_c|shape_env)\b",
    re.MULTILINE,
)


def test_only_one_file_has_private_names():
    assert [path.name for path in FOLDER.rglob("*.py") if PRIVATE.search(path.read_text())] == ["private.py"]
