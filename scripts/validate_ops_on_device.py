#!/usr/bin/env python3
"""Run the project's table of op cases on Core ML, and list where it differs from the simulator.

Exit status: 0 they agree on every case, 1 they do not or a case could not be run, 2 nothing could be run.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import platform
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import mil_lower

# The simulator rounds once per op. A chip may also round inside one, or approximate it.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}

Job = tuple[str, str]  # The name of a case, and a precision.


def read_cases() -> dict[str, Any]:
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    from tests.cases import all_cases

    return {case.name: case for case in all_cases()}


def difference(got: np.ndarray, want: np.ndarray, tolerance: float) -> str | None:
    if got.shape != want.shape:
        return f"shape {list(got.shape)} on Core ML, {list(want.shape)} in the simulator"
    if want.dtype.kind in "fc":
        # The median sets the scale of errors near zero, so that one huge value cannot hide the others.
        sizes = np.abs(want[np.isfinite(want) & (want != 0)]).astype(np.float64)
        floor = tolerance * (np.median(sizes) if sizes.size else 1)
        wrong = ~np.isclose(got.astype(complex), want.astype(complex), rtol=tolerance, atol=floor, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    first = f"at {[int(index) for index in at]}: {got[at]} on Core ML, {want[at]} in the simulator"
    return f"{wrong.sum()} of {wrong.size} values, first {first}"


def work(jobs: list[Job], scratch: Path, parent: Connection) -> None:
    """Sends `(step, None, "")` before each step, and `(step, status, detail)` at the end of each job."""
    cases = read_cases()
    for name, precision in jobs:
        case = cases[name]
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            package = Path(folder) / "case.mlpackage"
            try:
                parent.send((step := "converting", None, ""))
                mil_lower.convert(case.graph(), package, precision=precision)
                parent.send((step := "simulating", None, ""))
                want = mil_lower.load(package, runtime="simulator").predict(case.feeds)
                parent.send((step := "loading", None, ""))
                model = mil_lower.load(package, runtime="coreml")
                parent.send((step := "predicting", None, ""))
                got = model.predict(case.feeds)
                tolerance = TOLERANCES.get(precision, TOLERANCES["fp16"])
                found = {output: difference(got[output], want[output], tolerance) for output in want}
            except Exception as error:
                parent.send((step, "error", f"{type(error).__name__}: {error}"))
            else:
                detail = "; ".join(f"'{output}': {text}" for output, text in found.items() if text)
                parent.send((step, "differs" if detail else "agrees", detail))


def run(jobs: list[Job], scratch: Path, timeout: float) -> Iterator[dict[str, str]]:
    """Core ML can abort its process (rule D11). One child takes job after job, and a new one follows a crash."""
    context = multiprocessing.get_context("spawn")
    done = 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(jobs[done:], scratch, sender), daemon=True)
        child.start()
        sender.close()
        step, alive = "starting", True
        try:
            while alive and done < len(jobs):
                try:
                    alive = receiver.poll(timeout)
                    step, status, detail = receiver.recv() if alive else (step, "timed out", f"after {timeout:g} s")
                except EOFError:
                    child.join()
                    code = child.exitcode or 0
                    alive, status = False, "crashed"
                    detail = (signal.strsignal(-code) if code < 0 else None) or f"exit status {code}"
                if status is not None:
                    name, precision = jobs[done]
                    yield {"case": name, "precision": precision, "status": status, "step": step, "detail": detail}
                    done += 1
            if alive:
                child.join(timeout)
        finally:
            child.kill()
            child.join()
            receiver.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the cases whose name holds one of these")
    parser.add_argument("--precision", choices=TOLERANCES, help="default: each one that a case lists")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to allow for a step (default: 300)")
    parser.add_argument("-o", "--output", type=Path, metavar="JSON", help="write every result to this file")
    options = parser.parse_args()
    if platform.system() != "Darwin":
        parser.exit(2, "Error: this script needs macOS, since Core ML runs nowhere else.\n")
    if options.output and not options.output.parent.is_dir():
        parser.error(f"the folder {options.output.parent} does not exist")
    jobs = [
        (name, precision)
        for name, case in read_cases().items()
        for precision in case.precisions
        if any(word in name for word in options.words or [""]) and options.precision in (None, precision)
    ]
    if not jobs:
        parser.error("no case matches")

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for result in run(jobs, Path(scratch), options.timeout):
            results.append(result)
            if result["status"] != "agrees":
                when = "" if result["status"] == "differs" else f" while {result['step']}"
                print("{case} [{precision}] {status}{when}: {detail}".format(when=when, **result), flush=True)
    counts = Counter(result["status"] for result in results)
    print(f"{len(results)} runs: " + ", ".join(f"{status} {count}" for status, count in counts.most_common()))
    if options.output:
        report = {"macos": platform.mac_ver()[0], "machine": platform.machine(), "results": results}
        options.output.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return 0 if counts["agrees"] == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
