"""Shows a benchmark's figures."""

from typing import Any

Report = dict[str, Any]


def as_table(report: Report) -> str:
    """Return a report as text, with a line for each figure and a column for each workload."""
    rows = report.get("workloads")
    lines = [f"{key:<28}{_cell(value)}" for key, value in report.items() if key != "workloads"]
    if not rows:
        return "\n".join(lines)
    lines.append("")
    width = max(12, *(len(_cell(value)) + 2 for row in rows for value in row.values()))
    for key in rows[0]:
        lines.append(f"{key:<28}" + "".join(_cell(row[key]).rjust(width) for row in rows))
    return "\n".join(lines)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,.2f}" if isinstance(value, float) else str(value)
