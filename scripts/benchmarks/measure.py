"""Time and peak memory of a whole process."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

# On Linux a child's peak starts from the size of the process that forked it, so a fresh, small one stands between.
_PARENT = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[2:], stdout=open(sys.argv[1], "w") if sys.argv[1] else sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
sys.exit(status)
"""


def measure(argv: Sequence[str | os.PathLike[str]], timeout: float = 900) -> tuple[float, int]:
    """Seconds of wall time and peak resident bytes. Raises if the command fails."""
    return measure_with_cpu(argv, timeout)[:2]


def measure_with_cpu(
    argv: Sequence[str | os.PathLike[str]], timeout: float, output: str | os.PathLike[str] = ""
) -> tuple[float, int, float]:
    """The third figure is the seconds that the cores spent on it, which other work on the machine changes less.

    What the command prints goes to the file `output`, if one is named.
    """
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", _PARENT, output, *argv],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            timeout=timeout,
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(map(str, argv))} failed:\n{log.read()[-2000:]}")
    peak, cpu = done.stdout.split()
    return seconds, int(peak) * (1 if sys.platform == "darwin" else 1024), float(cpu)
