"""Why a row cannot be used, and a tally of such rows."""

import logging
from typing import Any

from draftsmith.errors import UserError
from draftsmith.wording import count

MAX_PLACES = 3
# Reasons are stored as JSON keys, and some are not clauses. These words go before those that start so.
LEAD_INS = {
    "{} is": ("not valid JSON", "nested more", "longer than"),
    "{} has": ("two ", "no user turn", "no messages", "no answer to", "token ids outside"),
    "{} has an": ("unknown role",),
    "{}": ("holds",),
    "Draftsmith": ("cannot tell", "expected"),
}

logger = logging.getLogger(__name__)


class UnusableRow(Exception):
    """Rows are counted by `reason`, so what varies from row to row goes in `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail[:200]

    def __str__(self) -> str:
        clause = _as_clause(self.reason, 1)
        return f"{clause} ({self.detail})" if self.detail else clause


class Reasons(dict[str, dict[str, Any]]):
    """For each reason: a `count`, the first `places`, and the first one's `detail`."""

    def add(self, place: str, problem: UnusableRow) -> None:
        entry = self.setdefault(problem.reason, {"count": 0, "places": [], "detail": problem.detail})
        entry["count"] += 1
        if len(entry["places"]) < MAX_PLACES:
            entry["places"].append(place)

    def lines(self, noun: str = "row", outcome: str = "could not be used") -> list[str]:
        """A sentence for each reason, the most common first."""
        lines = []
        for reason, entry in sorted(self.items(), key=lambda item: -item[1]["count"]):
            number, places = entry["count"], list(entry["places"])
            if entry["detail"]:
                places[0] += f" ({entry['detail']})"
            more = f" and {number - len(places):,} more" if number > len(places) else ""
            because = _as_clause(reason, number)
            lines.append(
                f"{count(number, noun)} {outcome}, because {because}. See {', '.join(places)}{more}."
            )
        return lines

    def warn(self, noun: str = "row", outcome: str = "could not be used") -> None:
        for line in self.lines(noun, outcome):
            logger.warning("%s", line)

    def error(self, headline: str, noun: str = "row") -> UserError:
        return UserError("\n  ".join([headline, *self.lines(noun)]))


def _as_clause(reason: str, number: int) -> str:
    for lead_in, starts in LEAD_INS.items():
        if reason.startswith(starts):
            return f"{lead_in.format('it' if number == 1 else 'each')} {reason}"
    return reason if number == 1 else reason.replace("refuses it", "refuses them")
