"""`mil-lower inspect`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mil_lower.cli.common import Result, binding_flags, command

if TYPE_CHECKING:
    from mil_lower.checks.findings import Finding

_PLAN = "Plan for the CPU and the Neural Engine (NE), estimated from reports; only a device can tell"
_NO_FRAMING = "Vision cannot frame a picture as this model needs"
_INDEXES = ("Manifest.json", "parts.json")  # Of a package, and of a folder of parts.


@command
@click.argument("path", metavar="MODEL|PACKAGE")
@click.argument("folder", metavar="[DIR]", required=False)
@binding_flags
@click.option("--task", metavar="TASK", help="What a checkpoint is to do. By default it is read from its files.")
@click.option(
    "--swift",
    is_flag=True,
    help="Print the Swift that calls PACKAGE, or write a Swift package into DIR.",
)
def inspect(path: str, folder: str | None, swift: bool, **bindings: Any) -> Result:
    """Say what MODEL needs in order to convert, or what may go wrong with PACKAGE on a device.

    Exit status 2 means that the model has an unsupported op, or that the package breaks a rule.
    """
    if folder is not None and not swift:
        raise click.UsageError(f"Got unexpected extra argument ({folder}). To write Swift into it, add --swift")
    if Path(path).suffix.lower() == ".mlpackage" or any((Path(path) / name).is_file() for name in _INDEXES):
        if any(bindings.values()):
            raise click.UsageError("--shape, --dim, --fix and --task are for a model, and this is a package")
        if folder is not None:
            return _swift_package(Path(path), Path(folder))
        return _swift(Path(path)) if swift else _inspect_package(Path(path))
    if swift:
        raise click.UsageError("--swift needs an .mlpackage: convert the model first")
    return _inspect_model(path, bindings)


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {line}" for line in lines)] if lines else []


def _grouped(findings: list[Finding]) -> list[str]:
    """A line for all the findings that differ only in their source node and their numbers."""
    from mil_lower.placement.wording import likewise

    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.rule, re.sub(r"[0-9]+", "", finding.message)), []).append(finding)
    return [f"{group[0]}{likewise([finding.source for finding in group])}" for group in groups.values()]


def _inspect_model(model: str, bindings: dict[str, Any]) -> Result:
    from mil_lower.conversion.options import Options
    from mil_lower.converters.reading import survey
    from mil_lower.graph.errors import about
    from mil_lower.graph.feeds import describe

    with about(model):
        source = survey(model, Options.of(**bindings).request)
    graph = next(iter(source.functions.values()))
    inputs = {name: describe(value.type) for name, value in graph.inputs.items()}
    outputs = {name: str(value.type) for name, value in graph.outputs.items()}
    lines = [
        model,
        *(f"  input   {name}: {text}" for name, text in inputs.items()),
        *(f"  output  {name}: {text}" for name, text in outputs.items()),
        *_section("Unsupported", source.unsupported),
        *_section("Dims", source.open_dims),
        *([] if source.unsupported or source.open_dims else ["Every op is supported and every dim has a value."]),
    ]
    data = {"inputs": inputs, "outputs": outputs, "unsupported": source.unsupported, "open_dims": source.open_dims}
    return Result(data, "\n".join(lines), 2 if source.unsupported else 0)


def _swift(path: Path) -> Result:
    from mil_lower.package.reading import read_package
    from mil_lower.package.signatures import framings_of
    from mil_lower.package.swift import swift_example
    from mil_lower.placement.loading import default_compute_units
    from mil_lower.swift_package.writing import swift_package

    package = read_package(path)
    code = swift_example(path, package.spec, framings_of(package), default_compute_units(package))
    if package.parts or code is None:
        need = "Core ML does not call a model's parts in turn" if package.parts else _NO_FRAMING
        why = f"// {need}. `mil-lower inspect PACKAGE --swift DIR` writes"
        code = f"{why}\n// the Swift package that does, which is called like this.\n{swift_package(package).example}"
    return Result({"swift": code}, code)


def _swift_package(path: Path, folder: Path) -> Result:
    from mil_lower.package.reading import read_package
    from mil_lower.swift_package.writing import swift_package, write_folder

    made = swift_package(package := read_package(path))
    write_folder(made.files, folder, package.path)
    lines = [
        f"{folder} holds the Swift library {made.module}, with the class {made.face.name}. See its README.md.",
        *made.notes,
        "It builds and runs on Linux. The files in Library/Apple have not been built against Apple's SDK.",
    ]
    data = {"folder": str(folder), "module": made.module, "class": made.face.name, "files": list(made.files)}
    return Result(data | {"notes": made.notes}, "\n".join(lines))


def _inspect_package(path: Path) -> Result:
    from dataclasses import asdict

    from mil_lower.checks import broken_rules
    from mil_lower.checks.findings import in_rule_order
    from mil_lower.package.reading import read_package
    from mil_lower.placement.cautions import find_cautions
    from mil_lower.placement.plan import plan_program
    from mil_lower.placement.wording import as_finding, describe_plans
    from mil_lower.summary import summarize

    package = read_package(path, takes_part=True)
    package.check_weights()
    summary = summarize(package)
    broken, cautions = (
        in_rule_order(found for part in package.each for found in check(part.program, part.weight_bytes))
        for check in (broken_rules, find_cautions)
    )
    plans = plan_program(package.program)
    lines = [
        str(summary),
        *(_section("Broken rules", _grouped(broken)) or ["It breaks no known rule for loading."]),
        *_section(_PLAN, describe_plans(plans)),
        # The summary has already warned of the size.
        *_section("Other risks on the Neural Engine", _grouped([found for found in cautions if found.rule != "N20"])),
    ]
    estimates = in_rule_order([*cautions, *(as_finding(found) for plan in plans for found in plan.breaks)])
    findings = {
        "broken_rules": list(map(asdict, broken)),
        "placement_estimates": list(map(asdict, estimates)),
        "plans": {plan.function: plan.to_dict() for plan in plans},
    }
    return Result(summary.to_dict() | findings, "\n".join(lines), 2 if broken else 0)
