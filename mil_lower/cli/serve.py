"""`mil-lower serve`."""

from __future__ import annotations

import contextlib
import sys

import click


@click.command(hidden=True)
def serve() -> None:
    """Run packages for the Swift library, which starts this command off Apple's systems."""
    from mil_lower.swift_package.serving import serve

    replies = sys.stdout.buffer
    with contextlib.redirect_stdout(sys.stderr):  # Whatever a library prints must not mix with the replies.
        serve(sys.stdin.buffer, replies)
