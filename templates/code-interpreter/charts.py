"""Reads the data back out of a Matplotlib figure, in the form of the SDK's `Chart` classes."""

import re
from typing import Any

Chart = dict[str, Any]


def describe(figure: Any) -> Chart:
    """A chart that cannot be read has the type `unknown`; its picture is there all the same."""
    charts = [of_axes(axes) for axes in figure.axes if axes.has_data() and axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0] | {"title": charts[0]["title"] or figure.get_suptitle() or None}
    kind = "superchart" if charts else "unknown"
    return {"type": kind, "title": figure.get_suptitle() or None, "elements": charts}


def of_axes(axes: Any) -> Chart:
    chart = {"title": axes.get_title() or None}
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        label = axis.get_label_text()
        unit = re.search(r"\((.+)\)$|\[(.+)\]$", label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    for read in pie, bars, boxes, lines, dots:
        try:
            if found := read(axes):
                return chart | found
        except (ValueError, TypeError, IndexError):
            break
    return chart | {"type": "unknown", "elements": []}


def named(artist: Any, kind: str, place: int) -> str:
    """Matplotlib's own labels start with an underscore."""
    label = artist.get_label() or "_"
    return f"{kind} {place}" if label.startswith("_") else label


def of_type(artists: Any, name: str) -> list[Any]:
    return [artist for artist in artists if type(artist).__name__ == name]


def scale(axis: Any) -> str:
    converter = type(axis.get_converter()).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else axis.get_scale()


def values(axis: Any, numbers: Any) -> list[Any]:
    from matplotlib.dates import num2date

    if scale(axis) == "datetime":
        return [num2date(number).isoformat() for number in numbers]
    if scale(axis) == "categorical":
        return axis.get_major_formatter().format_ticks(list(numbers))
    return [float(number) for number in numbers]


def tick_label(axis: Any, place: float) -> str:
    """The name at this place on the axis, or else the place itself."""
    is_named = type(axis.get_major_formatter()).__name__ != "ScalarFormatter"
    ticks = sorted(
        zip(abs(axis.get_ticklocs() - place), axis.get_ticklabels(), strict=False), key=lambda it: it[0]
    )
    if is_named and ticks and ticks[0][0] < 0.5:
        return ticks[0][1].get_text()
    return values(axis, [place])[0] if scale(axis) == "datetime" else f"{place:g}"


def points(axes: Any, kind: str, series: list[tuple[str, Any]]) -> Chart | None:
    def element(label: str, xy: Any) -> Chart:
        pairs = zip(values(axes.xaxis, xy[:, 0]), values(axes.yaxis, xy[:, 1]), strict=True)
        return {"label": label, "points": list(pairs)}

    chart = {"type": kind, "elements": [element(label, xy) for label, xy in series if len(xy)]}
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        chart[f"{name}_scale"] = scale(axis)
        chart[f"{name}_ticks"] = values(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return chart if chart["elements"] else None


def lines(axes: Any) -> Chart | None:
    # A rule across the whole plot is no data.
    drawn = [line for line in axes.lines if line.get_transform() is axes.transData]
    kind = "scatter" if all(line.get_linestyle() == "None" for line in drawn) else "line"
    return points(axes, kind, [(named(it, "Line", k), it.get_xydata()) for k, it in enumerate(drawn)])


def dots(axes: Any) -> Chart | None:
    groups = of_type(axes.collections, "PathCollection")
    return points(axes, "scatter", [(named(it, "Group", k), it.get_offsets()) for k, it in enumerate(groups)])


def pie(axes: Any) -> Chart | None:
    elements = [
        {"label": named(it, "Slice", k), "angle": float(abs(it.theta2 - it.theta1)), "radius": float(it.r)}
        for k, it in enumerate(of_type(axes.patches, "Wedge"))
    ]
    return {"type": "pie", "elements": elements} if elements else None


def bars(axes: Any) -> Chart | None:
    elements = []
    for k, group in enumerate(of_type(axes.containers, "BarContainer")):
        lying = group.orientation == "horizontal"
        for bar, value in zip(group, group.datavalues, strict=True):
            label = tick_label(axes.yaxis if lying else axes.xaxis, bar.get_center()[int(lying)])
            elements.append({"label": label, "group": named(group, "Group", k), "value": float(value)})
    return {"type": "bar", "elements": elements} if elements else None


def boxes(axes: Any) -> Chart | None:
    """Matplotlib keeps no record of a box plot, so a box is known by its outline and two whiskers."""
    drawn = [line.get_xydata() for line in axes.lines]
    outlines = [xy for xy in drawn if len(xy) == 5 and (xy[0] == xy[-1]).all()]
    outlines += [patch.get_path().vertices for patch in of_type(axes.patches, "PathPatch")]
    strokes = [xy for xy in drawn if len(xy) == 2]
    marks = [xy for line in axes.lines if line.get_linestyle() == "None" for xy in line.get_xydata()]
    elements = []
    for outline in outlines:
        low, high = outline[:5].min(axis=0), outline[:5].max(axis=0)
        for across, along in (0, 1), (1, 0):
            middle = (low[across] + high[across]) / 2
            centred = [xy for xy in strokes if abs(xy[:, across].mean() - middle) < 1e-9]
            whiskers = [xy[1, along] for xy in centred if xy[0, across] == xy[1, across]]
            medians = [xy[0, along] for xy in centred if abs(xy[:, across].min() - low[across]) < 1e-9]
            if len(whiskers) == 2 and medians:
                numbers = min(whiskers), low[along], medians[-1], high[along], max(whiskers)
                names = "min", "first_quartile", "median", "third_quartile", "max"
                box = dict(zip(names, map(float, numbers), strict=True))
                box["outliers"] = [float(xy[along]) for xy in marks if abs(xy[across] - middle) < 1e-9]
                elements.append(box | {"label": tick_label((axes.xaxis, axes.yaxis)[across], middle)})
                break
    return {"type": "box_and_whisker", "elements": elements} if elements else None
