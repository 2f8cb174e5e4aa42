"""Turns the results of benchmarks/lowering.py into tables and a plot."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.trials import DEFAULTS, LEGACY, ONNX, OURS, ROUTES, Figures

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
PEERS = (ONNX, LEGACY)
Results = dict[str, Any]
Routes = dict[str, list[Figures]]
"""The trials of each route. Those at the same index ran one after the other."""
Column = tuple[str, Sequence[str], str]
"""A route, those that it is compared with, and the figure."""


def failures(results: Results) -> list[str]:
    """Lists fx2trt's failures. A baseline's failure is a result, not an error."""
    return [
        f"{measure}: {name}, {route}: {figures['problem']}"
        for measure in results.keys() - {"machine"}
        for name, routes in results[measure].items()
        for route in routes.keys() - PEERS
        for figures in routes[route]
        if "problem" in figures
    ]


def tables(results: Results) -> dict[str, str]:
    """Returns each table as Markdown, keyed by the name of its marker in the page."""
    makers = {
        "time": ("time", _time),
        "defaults": ("time", _defaults),
        "cache": ("cache", _cache),
        "memory": ("time", _memory),
        "fp32": ("time", _engines),
        "fp16": ("half", _engines),
        "mixed": ("mixed", _engines),
        "scaling": ("scaling", _scaling),
        "passes": ("passes", _passes),
    }
    made = {name: make(results[measure]) for name, (measure, make) in makers.items() if measure in results}
    return {"machine": f"Measured with {results['machine']}.", **made}


def write_page(results: Results) -> None:
    text = PAGE.read_text()
    for name, table in tables(results).items():
        start = text.index(f"<!-- {name} -->")
        text = f"{text[:start]}<!-- {name} -->\n{table}\n\n{text[text.index('<!-- end -->', start) :]}"
    PAGE.write_text(text)
    plot(results).savefig(PAGE.with_suffix(".png"), dpi=110)


def _markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _median(trials: Sequence[Figures], key: str) -> float:
    return statistics.median(figures[key] for figures in trials)


def _succeeded(routes: Routes, route: str) -> bool:
    return route in routes and not any("problem" in figures for figures in routes[route])


def _cell(routes: Routes, route: str, show: Callable[[list[Figures]], str]) -> str:
    return show(routes[route]) if _succeeded(routes, route) else "fails" if route in routes else ""


def _seconds(trials: Sequence[Figures], key: str = "seconds") -> str:
    return f"{_median(trials, key):.1f} s"


def _ratios(routes: Routes, ours: str, peers: Sequence[str], key: str) -> list[float]:
    """For each trial, `ours` over the best of `peers`. It is empty if they all failed."""
    known = [routes[peer] for peer in peers if _succeeded(routes, peer)]
    rounds = zip(routes[ours], *known, strict=True) if known else []
    return [mine[key] / min(figures[key] for figures in others) for mine, *others in rounds]


def _means(models: Iterable[Sequence[float]]) -> list[float]:
    """For each trial, the geometric mean over the models that have ratios."""
    return [statistics.geometric_mean(ratios) for ratios in zip(*filter(None, models), strict=True)]


def _times(ratios: Sequence[float], digits: int = 2) -> str:
    """The median, and the spread if there is one."""
    if not ratios:
        return ""
    low, middle, high = (f"{pick(ratios):.{digits}f}" for pick in (min, statistics.median, max))
    return f"{middle}x" if low == high else f"{middle}x ({low} to {high})"


def _compared(models: dict[str, Routes], cells: Callable[[Routes], list[str]], *columns: Column) -> list[list[str]]:
    """A row of `cells` and ratios for each model, and one of the ratios' geometric means."""
    ratios = {name: [_ratios(routes, *column) for column in columns] for name, routes in models.items()}
    rows = [[name, *cells(routes), *map(_times, ratios[name])] for name, routes in models.items()]
    means = [_times(_means(column)) for column in zip(*ratios.values(), strict=True)]
    return [*rows, ["Geometric mean", *[""] * (len(rows[0]) - len(means) - 1), *means]]


def _share(trials: Sequence[Figures], key: str) -> str:
    return f"{statistics.median(figures[key] / figures['seconds'] for figures in trials):.0%}"


def _time(models: dict[str, Routes]) -> str:
    def cells(routes: Routes) -> list[str]:
        ours, *peers = (_cell(routes, route, _seconds) for route in (OURS, *PEERS))
        return [ours, *(_share(routes[OURS], key) for key in ("tracing_seconds", "builder_seconds")), *peers]

    head = ["Model", OURS, "Tracing", "Builder", *PEERS, "vs. ONNX", "vs. dynamo=False"]
    return _markdown(head, _compared(models, cells, *((OURS, [peer], "seconds") for peer in PEERS)))


def _defaults(models: dict[str, Routes]) -> str:
    columns = [(DEFAULTS, [other], "seconds") for other in (ONNX, OURS)]
    rows = _compared(models, lambda routes: [_seconds(routes[DEFAULTS])], *columns)
    return _markdown(["Model", OURS, "vs. ONNX", "vs. `verify=False`"], rows)


def _cache(models: dict[str, Routes]) -> str:
    def cells(routes: Routes) -> list[str]:
        return [_seconds(routes["cold"]), _seconds(routes["warm"]), _seconds(routes["warm"], "tracing_seconds")]

    rows = _compared(models, cells, ("warm", ["cold"], "seconds"))
    return _markdown(["Model", "Cold", "Warm", "Of which tracing", "Warm vs. cold"], rows)


def _megabytes(trials: Sequence[Figures], key: str = "peak_bytes", digits: int = 0) -> str:
    return f"{_median(trials, key) / 1e6:.{digits}f} MB"


def _memory(models: dict[str, Routes]) -> str:
    columns = [(route, PEERS, "peak_bytes") for route in (OURS, DEFAULTS)]
    rows = _compared(models, lambda routes: [_cell(routes, route, _megabytes) for route in ROUTES], *columns)
    return _markdown(["Model", *ROUTES, "fx2trt vs. the better baseline", "The same, verifying"], rows)


def _engine(trials: Sequence[Figures]) -> str:
    text = f"{_median(trials, 'kernels'):g}, {_megabytes(trials, 'activation_bytes', 1)}"
    blocks = trials[0].get("attentions")
    return f"{text}, {trials[0]['fused_attentions']} of {blocks}" if blocks else text


def _engines(models: dict[str, Routes]) -> str:
    columns = [(OURS, PEERS, key) for key in ("kernels", "activation_bytes")]
    rows = _compared(models, lambda routes: [_cell(routes, route, _engine) for route in (OURS, *PEERS)], *columns)
    return _markdown(["Model", OURS, *PEERS, "Kernels vs. the better baseline", "Memory vs. the better baseline"], rows)


def _scaling(forms: dict[str, Routes]) -> str:
    def growth(routes: Routes, seconds: Callable[[Figures], float]) -> str:
        few, many = (list(map(seconds, trials)) for trials in routes.values())
        ratios = [large / small for small, large in zip(few, many, strict=True)]
        return f"{statistics.median(few):.1f} s to {statistics.median(many):.1f} s: {_times(ratios, 1)}"

    rows = [
        [
            name,
            " to ".join(str(trials[0]["builds"]) for trials in routes.values()),
            growth(routes, lambda figures: figures["seconds"] - figures["builder_seconds"]),
            growth(routes, lambda figures: figures["builder_seconds"]),
        ]
        for name, routes in forms.items()
    ]
    counts = " to ".join(next(iter(forms.values())))
    return _markdown([f"{counts} blocks", "Engines", "Time in fx2trt", "Time in the builder"], rows)


def _passes(passes: dict[str, Routes]) -> str:
    rows = [[f"`{name}`", runs["without"][0]["model"], *map(_engine, runs.values())] for name, runs in passes.items()]
    return _markdown(["Pass", "Model", "Without", "With"], rows)


def plot(results: Results) -> Figure:
    panels = [
        ("CPU time to the plan", "time", "seconds"),
        ("Peak memory while lowering", "time", "peak_bytes"),
        ("Kernels, FP16", "mixed", "kernels"),
        ("Activation memory, FP16", "mixed", "activation_bytes"),
    ]
    colors = dict(zip(ROUTES, ("#1f77b4", "#9ecae1", "#8c8c8c", "#cfcfcf"), strict=True))
    figure = Figure(figsize=(11, 8), layout="constrained")
    for axes, (title, measure, key) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        models = results[measure]
        shown = list(next(iter(models.values())))
        for offset, route in enumerate(shown):
            places = [index + (offset - (len(shown) - 1) / 2) * 0.21 for index in range(len(models))]
            sizes = [_against_onnx(routes, route, key) for routes in models.values()]
            bars = axes.barh(places, sizes, 0.21, color=colors[route], label=route)
            axes.bar_label(bars, [f"{size:.2f}" if size else "fails" for size in sizes], fontsize=7, padding=2)
        axes.set_yticks(range(len(models)), list(models))
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.15, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.supxlabel("Relative to the ONNX route, or to fx2trt where it fails; less is better", fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _against_onnx(routes: Routes, route: str, key: str) -> float:
    unit = ONNX if _succeeded(routes, ONNX) else OURS
    return statistics.median(_ratios(routes, route, [unit], key)) if _succeeded(routes, route) else 0
