"""The HTML report: one page, with nothing to fetch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2

from mil_lower.comparison.results import Verification
from mil_lower.compression.record import StoredLayer
from mil_lower.compression.schemes import SCHEMES
from mil_lower.graph.core import nested
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.phrases import counted
from mil_lower.package.destination import scratch_beside
from mil_lower.package.names import identifier
from mil_lower.package.reading import SavedPackage
from mil_lower.placement import wording
from mil_lower.placement.plan import Plan, plan_program
from mil_lower.summary import format_size, summarize
from mil_lower.verification.verdict import Verdict

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 888, 14, 264  # The plot's frame, in the SVG's units.
_LAYERS = 30
_LEAST_BAR, _COLUMN = 6, 110


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str
    kind: str  # "fp16", "wide" or "culprit".


@dataclass(frozen=True)
class Bar:
    """A segment of a plan, in the SVG's units."""

    x: float
    width: float
    unit: str
    label: str


@dataclass(frozen=True)
class Column:
    """A weight in the plot of size and loss, in the SVG's units."""

    x: float
    width: float
    size: float
    loss: float
    kind: str
    label: str


def check_report_file(path: Path, package: SavedPackage) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InvalidError(f"{path}: a report is a file whose name ends in .html")
    if path.resolve().is_relative_to(package.path.resolve()):
        raise InvalidError(f"{path} is inside the package: write the report outside {package.path}")


def write_report(path: Path, result: Verification, verdict: Verdict) -> None:
    package = verdict.subject.package
    manifest = package.manifest
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["size"] = format_size
    template = resources.files("mil_lower.verification").joinpath("report.html.jinja").read_text(encoding="utf-8")
    summary = summarize(package)
    page = environment.from_string(template).render(
        name=package.path.name,
        result=result,
        summary=summary,
        columns=_columns(summary.compression.layers if summary.compression else []),
        regions=manifest.fp32_regions if manifest else None,
        layers=_layers(verdict),
        plans=[(plan, _bars(plan)) for plan in plan_program(package.program)],
        wording=wording,
        case=verdict.focus.figures.case,
        frame=(_LEFT, _RIGHT, _TOP, _BOTTOM),
        **_plot(verdict, result),
    )
    with scratch_beside(path) as scratch:
        (scratch / "report").write_text(page, encoding="utf-8", errors="replace")
        (scratch / "report").replace(path.resolve())


def _plot(verdict: Verdict, result: Verification) -> dict[str, object]:
    """The plot of each tensor's SNR. An exact tensor lies on the top edge, and one with NaNs on the bottom edge."""
    readings = list(verdict.readings.values())
    finite = [reading.snr_db for reading in readings if math.isfinite(reading.snr_db)] + [result.min_snr]
    low, high = max(min(0, math.floor(min(finite) / 20) * 20), -60), min(math.floor(max(finite) / 20) * 20 + 20, 160)
    low, high = min(low, math.floor(result.min_snr)), max(high, math.ceil(result.min_snr), 20)

    def height(snr: float) -> float:
        return round(_BOTTOM - (min(max(snr, low), high) - low) / (high - low) * (_BOTTOM - _TOP), 1)

    points, bad = [], result.first_bad_node
    suspects = {f"{bad.op_type} '{bad.node}'", *bad.fused_with} if bad else set()
    for number, reading in enumerate(readings):
        origin = str(reading.value.node.origin) if reading.value.node else ""
        is_culprit = bad and origin in suspects and reading.snr_db == bad.snr_db
        kind = "culprit" if is_culprit else "fp16" if reading.half else "wide"
        text = "exact" if reading.snr_db == math.inf else f"{reading.snr_db:.1f} dB"
        x = round(_LEFT + (number + 0.5) / len(readings) * (_RIGHT - _LEFT), 1)
        points.append(Point(x, height(reading.snr_db), f"{origin}: {text}", kind))
    ticks = [(level, height(level)) for level in range(low, high + 1, 20 * math.ceil((high - low) / 200))]
    return {"points": points, "ticks": ticks, "goal": height(result.min_snr)}


def _bars(plan: Plan) -> list[Bar]:
    """A bar's width follows its share of the arithmetic, above a least width that keeps every segment in sight."""
    least = min(_LEAST_BAR, (_RIGHT - _LEFT) / 2 / max(len(plan.segments), 1))
    shared, x, bars = _RIGHT - _LEFT - least * len(plan.segments), float(_LEFT), []
    for segment in plan.segments:
        share = plan.share(segment.ops)
        size = f"{counted(len(segment.ops), 'op')}, {wording.percent(share)} of the arithmetic"
        width = least + shared * share
        bars.append(Bar(round(x, 2), round(width, 2), segment.unit, f"{size}: {wording.describe_segment(segment)}"))
        x += width
    return bars


def _columns(layers: Sequence[StoredLayer]) -> list[Column]:
    """The loss is a weight's part of the model's where a budget measured that, and else its layer's own error."""
    losses = [x.loss if x.loss is not None else 0 if x.snr_db is None else 10 ** (-x.snr_db / 10) for x in layers]
    largest, worst = max((layer.size for layer in layers), default=0) or 1, max(losses, default=0) or 1
    width, columns = (_RIGHT - _LEFT) / max(len(layers), 1), []
    for number, (layer, loss) in enumerate(zip(layers, losses, strict=True)):
        figures = [layer.format, format_size(layer.size)]
        figures += [f"SNR {layer.snr_db:.1f} dB"] if layer.snr_db is not None else []
        figures += [f"loss {layer.loss:.2g}"] if layer.loss else []
        up, down = (round(_COLUMN * math.sqrt(max(share, 0)), 1) for share in (layer.size / largest, loss / worst))
        kind = f"bits{SCHEMES[layer.format].bits}" if layer.format in SCHEMES else "float"
        label = f"{layer.name}: {', '.join(figures)}"
        columns.append(Column(round(_LEFT + number * width, 2), round(0.85 * width, 2), up, down, kind, label))
    return columns


def _layers(verdict: Verdict) -> list[tuple[str, int]]:
    """Bytes of constants by the source node that first reads them, largest first. Functions share their weights."""
    graphs = verdict.subject.source.functions.values()
    origins = {identifier(n.origin.name): str(n.origin) for graph in graphs for n in nested(graph.nodes) if n.origin}
    sizes: Counter[str] = Counter()
    counted: set[object] = set()
    for part, function in ((p, f) for p in verdict.subject.package.each for f in p.program.functions.values()):
        makers = {value.name: op for op in function.ops if op.is_constant for value in op.outputs}
        for op in function.ops:
            stack = [] if op.is_constant else [value for value in op.operands() if value.is_constant]
            while stack:
                value = stack.pop()
                if value.literal is None:
                    stack += makers[value.name].operands() if value.name in makers else []
                    continue
                if (key := (part, value.literal.blob or value)) not in counted:
                    counted.add(key)
                    sizes[origins.get(op.source, op.source)] += value.nbytes
    largest, rest = sizes.most_common()[:_LAYERS], sizes.most_common()[_LAYERS:]
    return [*largest, (f"{len(rest):,} others", sum(size for _, size in rest))] if rest else largest
