#!/usr/bin/env python3
"""Runs the script that each kit holds, from a checkout in which nothing need be installed. See its --help."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[1] / "mil_lower/device/validate_on_device.py"), run_name="__main__")
