"""Which snapshots of a series a policy keeps, by the rules of restic 0.14. Pure."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from datetime import UTC, datetime

# The period that a time falls in. Weeks are ISO weeks, from Monday.
_PERIODS: Mapping[str, Callable[[datetime], Hashable]] = {
    "hourly": lambda time: (time.date(), time.hour),
    "daily": lambda time: time.date(),
    "weekly": lambda time: time.isocalendar()[:2],
    "monthly": lambda time: (time.year, time.month),
}


def reasons_to_keep(times: Sequence[str], policy: Mapping[str, int]) -> list[tuple[str, ...]]:
    """For snapshots in the order in which they were made, the rules that keep each.

    "last" keeps the N newest. Each other rule keeps the newest snapshot of each of the N latest periods, in UTC,
    that have one. The rules do not know of each other. The snapshot made last is kept even if the clock went back.

    >>> reasons_to_keep(["2030-01-01T09:00Z", "2030-01-01T10:00Z", "2030-01-05T10:00Z"], {"last": 1, "daily": 2})
    [(), ('daily',), ('last', 'daily')]
    """
    parsed = [datetime.fromisoformat(time).astimezone(UTC) for time in times]
    newest_first = sorted(range(len(times)), key=lambda number: (parsed[number], number), reverse=True)
    reasons: list[tuple[str, ...]] = [()] * len(times)
    for rule, count in policy.items():
        periods: dict[Hashable, int] = {}
        for number in newest_first:
            periods.setdefault(number if rule == "last" else _PERIODS[rule](parsed[number]), number)
        for number in list(periods.values())[:count]:
            reasons[number] += (rule,)
    if reasons and not reasons[-1]:
        reasons[-1] = ("newest",)
    return reasons
