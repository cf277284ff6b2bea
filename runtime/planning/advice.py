"""A plan as text for a terminal, as JSON for a program, and as a picture."""

import math
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.engine.config.groups import SCRIPTED
from runtime.planning.plots import Panel, plot
from runtime.planning.search import MOST_DEVICES, Goal, Prediction, Search

_WIDTH = 80
_GAP = "  "
_MOST_ROWS = 12
_MOST_RIVALS = 4
_PLOTTED_CONCURRENCIES = [2**power for power in range(11)]
_LEGEND = (
    "PP is pipeline stages, TP tensor shards and SP speculative stages. A pool D+T has draft and target workers, "
    "and may draft ahead of the verdicts. "
    "The times are means: to a request's first token, and between its later ones."
)


def _milliseconds(seconds: float) -> str:
    decimals = 0 if seconds >= 0.1 else 1
    return f"{1e3 * seconds:,.{decimals}f}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose rows each have a name, some figures and a remark."""
    name_width, *figure_widths, remark_width = (max(map(len, column)) for column in zip(*rows, strict=True))
    gaps = len(_GAP) * (len(figure_widths) + 1)
    name_width = min(name_width, _WIDTH - sum(figure_widths) - remark_width - gaps)
    lines = []
    for name, *figures, remark in rows:
        if len(name) > name_width:  # A long name has a line of its own.
            lines.append(name)
            name = ""
        lines.append(_GAP.join([name.ljust(name_width), *map(str.rjust, figures, figure_widths), remark]))
    return lines


def cards_needed(fewest: Prediction, rate: float) -> str:
    kind = fewest.layout.devices[0].removeprefix("emulated:")
    return f"{rate:g} requests a second need {len(fewest.layout.devices)} card(s) ({kind}): {fewest.layout.name}"


def refuse_impossible_limits(ranking: Sequence[Prediction], goal: Goal) -> None:
    """Raises if no layout is within the limits. The error names the one that is not met, and the nearest that is."""
    if ranking[0].excess <= 1:
        return
    limits = {"first_token": "--first-token-ms", "token": "--token-ms"}
    quickest = {name: min(ranking, key=lambda each: getattr(each.point, name)) for name in limits}
    impossible = [name for name, best in quickest.items() if getattr(best.point, name) > getattr(goal, name)]
    if not impossible:  # Each can be met, but not by the same layout.
        allowed = (each for each in ranking if each.point.first_token <= goal.first_token)
        quickest["token"] = min(allowed, key=lambda each: each.point.token)
    causes = []
    for name in impossible or ["token"]:
        nearest = math.ceil(1e4 * getattr(quickest[name].point, name)) / 10
        causes.append(
            f"{limits[name]} {1e3 * getattr(goal, name):g} cannot be met"
            + ("" if impossible else " together with the other limit")
            + (f" at a concurrency of {goal.concurrency}" if goal.concurrency else "")
            + f": the nearest that can is {nearest:g} ms, with {quickest[name].layout.name}"
        )
    raise ValueError("; ".join(causes))


@dataclass
class Plan:
    search: Search
    goal: Goal
    ranking: list[Prediction]
    left_out: dict[str, str]
    fewest: list[Prediction]  # for a rate of arrivals: the least hardware of each kind that serves it
    shared_options: dict[str, Any]  # what the commands of all layouts have
    program: str

    @property
    def _is_mixed(self) -> bool:
        return len(set(self.search.hardware.devices)) > 1

    def options_of(self, prediction: Prediction) -> dict[str, Any]:
        """The engine's keywords for a layout. Of mixed cards, they also say which worker takes which."""
        devices = prediction.layout.devices
        device = devices[0] if len(set(devices)) == 1 else ",".join(devices)
        return prediction.options | ({"device": device} if self._is_mixed else {})

    def command(self, prediction: Prediction) -> str:
        options = self.shared_options | self.options_of(prediction)
        if "," in options.get("device", ""):  # A layout may leave the last of the listed devices idle.
            options["device"] = ",".join(options["device"].split(",")[: len(prediction.layout.devices)])
        flags = (word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value)))
        return f"{self.program} {shlex.join(flags)} -i prompts.jsonl -o out.jsonl"

    def _name(self, prediction: Prediction) -> str:
        layout = prediction.layout
        kind, *others = set(layout.devices)
        if others:
            return layout.name
        notes = []
        if self._is_mixed:
            notes.append(Path(kind.removeprefix("emulated:")).stem)
        if len(layout.devices) < self.search.hardware.devices.count(kind):
            notes.append(f"{len(layout.devices)} cards")
        return f"{layout.name} ({', '.join(notes)})" if notes else layout.name

    def _as_json(self, prediction: Prediction) -> dict[str, Any]:
        point = prediction.point
        capacity = {"most_requests_per_second": prediction.capacity}
        if concurrency := self.goal.concurrency:
            capacity = {"decoding_tokens_per_second": self.search.decoding_rate(prediction.layout, concurrency)}
        return {
            "name": self._name(prediction),
            "options": self.options_of(prediction),
            "cards": len(prediction.layout.devices),
            "tokens_per_second": point.requests_per_second * self.search.workload.new_tokens,
            "first_token_ms": 1e3 * point.first_token,
            "token_ms": 1e3 * point.token,
            "concurrency": point.concurrency,
            "requests_per_second": point.requests_per_second,
            **capacity,
            "within_limits": prediction.excess <= 1,
            "bottleneck": prediction.bottleneck,
            "error": prediction.error,
            "assumptions": prediction.assumptions,
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "hardware": self.search.hardware.description,
            "layouts": list(map(self._as_json, self.ranking)),
            "left_out": self.left_out,
            "fewest_cards": list(map(self._as_json, self.fewest)),
            "command": self.command(self.ranking[0]),
        }

    def _heading(self) -> str:
        goal = self.goal
        workload = self.search.workload
        load = "as many requests as the limits allow, arriving at random"
        if goal.concurrency:
            load = f"{goal.concurrency} requests always in flight"
        elif goal.requests_per_second:
            load = f"{goal.requests_per_second:g} requests a second, arriving at random"
        limits = {"to the first token": goal.first_token, "between tokens": goal.token}
        within = " and ".join(f"{1e3 * limit:g} ms {name}" for name, limit in limits.items() if limit < math.inf)
        heading = (
            f"Predicted for {self.shared_options['model']} on {self.search.hardware.description}: {load}, "
            f"of {workload.prompt_tokens} + {workload.new_tokens} tokens each"
        )
        return f"{heading}, within {within}." if within else f"{heading}."

    def _table(self) -> str:
        by_capacity = not self.goal.concurrency
        rows = [["layout", "most req/s" if by_capacity else "tokens/s", "first ms", "token ms", "limited by"]]
        for each in self.ranking[:_MOST_ROWS]:
            rate = each.capacity * (1 if by_capacity else self.search.workload.new_tokens)
            times = map(_milliseconds, (each.point.first_token, each.point.token))
            limit = each.bottleneck if each.excess <= 1 else "too slow"
            footnote = "*" if each.assumptions else ""
            rows.append([self._name(each) + footnote, _figure(rate), *times, limit])
        lines = _aligned(rows)
        if (more := len(self.ranking) - _MOST_ROWS) > 0:
            lines.append(f"and {more} slower ones, which --json lists")
        return "\n".join(lines)

    def _notes(self) -> list[str]:
        notes = [_LEGEND]
        acceptance = f"{self.search.workload.acceptance:g}"
        if any(each.layout.draft_model for each in self.ranking):
            notes.append(f"A draft model's acceptance is taken to be {acceptance}.")
        if any(each.layout.adapter == SCRIPTED for each in self.ranking):
            notes.append(
                f"An adapter's is taken to be {acceptance} at any number of stages, which flatters more than 2."
            )
        if assumed := dict.fromkeys(each for shown in self.ranking[:_MOST_ROWS] for each in shown.assumptions):
            notes.append(f"* Extrapolated: {'; '.join(assumed)}.")
        return notes + [f"Left out, {name}: {reason}." for name, reason in self.left_out.items()]

    def _cards_needed(self) -> list[str]:
        if not (rate := self.goal.requests_per_second):
            return []
        best = self.ranking[0]
        answers = []
        if not self.goal.concurrency and best.capacity < rate:
            answers.append(f"These devices serve at most {_figure(best.capacity)} requests a second.")
        answers += [f"{cards_needed(each, rate)}." for each in self.fewest]
        if not self.fewest:
            answers.append(f"{rate:g} requests a second need more than {MOST_DEVICES} cards.")
        if self.goal.concurrency:
            answers.append("The table, and what follows, are for the concurrency.")
        return [" ".join(answers)]

    def _verdict(self) -> str:
        best, *others = self.ranking
        rivals = [self._name(each) for each in others if each.merit >= best.merit * (1 - best.error)]
        if (more := len(rivals) - _MOST_RIVALS) > 0:
            rivals[_MOST_RIVALS:] = [f"and {more} more"]
        error = f"its error of {best.error:.0%}"
        comparison = f"Within {error}: {'; '.join(rivals)}." if rivals else f"No other layout is within {error}."
        return f"Use {self._name(best)}. {comparison} To run it:"

    def as_text(self) -> str:
        notes = "\n".join(map(_paragraph, self._notes()))
        advice = map(_paragraph, [*self._cards_needed(), self._verdict()])
        text = "\n\n".join([_paragraph(self._heading()), self._table(), notes, *advice])
        return f"{text}\n  {self.command(self.ranking[0])}"

    def draw(self, path: Path) -> None:
        """Each mode's curve is that of its best layout at each concurrency."""
        search = self.search
        rows = []
        for concurrency in _PLOTTED_CONCURRENCIES:
            ranking, _ = search.rank(Goal(concurrency))
            best_of_mode = {each.layout.mode: each for each in reversed(ranking)}
            for mode, best in best_of_mode.items():
                total = best.point.requests_per_second * search.workload.new_tokens
                rows.append({"mode": mode, "each request's tokens/s": total / concurrency, "total tokens/s": total})
        title = f"{self.shared_options['model']} on {search.hardware.description}"
        plot(path, [Panel(title, rows, "each request's tokens/s", "total tokens/s", "mode")])
