"""Why a row cannot be used, and a tally of such rows."""

from typing import Any

PLACES_SHOWN = 3


class UnusableRow(Exception):
    """Rows are counted by `reason`, so what varies from row to row goes in `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail[:200]

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


class Reasons(dict[str, dict[str, Any]]):
    """For each reason: a `count`, the first `places`, and the first one's `detail`."""

    def add(self, place: str, problem: UnusableRow) -> None:
        entry = self.setdefault(problem.reason, {"count": 0, "places": [], "detail": problem.detail})
        entry["count"] += 1
        if len(entry["places"]) < PLACES_SHOWN:
            entry["places"].append(place)

    def lines(self) -> list[str]:
        lines = []
        for reason, entry in sorted(self.items(), key=lambda item: -item[1]["count"]):
            first, *others = entry["places"]
            places = [f"{first} ({entry['detail']})" if entry["detail"] else first, *others]
            places += ["..."] * (entry["count"] > len(places))
            lines.append(f"{entry['count']:,} x {reason}: {', '.join(places)}")
        return lines
