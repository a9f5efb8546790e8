"""Numbers as people type them, where a comma may end a number or mark its thousands."""

from __future__ import annotations

import re

from mil_lower.graph.errors import InvalidError

GROUPED = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+"  # Such as 16,384.


def without_thousands(text: str, what: str) -> str:
    """A list such as 512,1,024 as 512,1024. Only a leading zero shows that a comma marks thousands and ends nothing."""
    if not re.search(r"[0-9],0[0-9]", text):
        return text
    joined = re.sub(r"(?<![0-9.])[1-9][0-9]{0,2}(?:,0[0-9]{2})+(?![0-9])", lambda n: n[0].replace(",", ""), text)
    if re.search(r"[0-9],0[0-9]", joined) or re.search(r"[0-9],[1-9][0-9]{2}(?![0-9])", text):
        raise InvalidError(
            f"{what} is given as '{text}', which is ambiguous: a comma may separate numbers, or mark thousands. "
            "Write each number without commas or leading zeros, as in 512,1024"
        )
    return joined


def without_commas(text: str) -> str:
    """The text without commas that mark thousands. It must hold no list, so that 1,500 can only be one number."""
    return re.sub(rf"(?<![0-9,]){GROUPED}(?![0-9,])", lambda number: number[0].replace(",", ""), text)
