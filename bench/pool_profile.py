"""A pool's measured costs as a file, which `bench.pool` saves and `bench.simulate` runs on."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from runtime.costs import CostCurve, CostModel
from runtime.pool.state import SideSpec
from runtime.stored import Format, check_types

_FORMAT = Format("outrider-pool-profile", version=2)
Points = Sequence[Sequence[float]]


@dataclass
class SideProfile:
    forward: Points  # (rows, seconds)
    copy: Points  # (tokens, seconds)
    token_bytes: int
    activity: Points = ((1, 1.0),)  # (requests, share of the device at work), where known
    key_seconds: float = 0.0  # as in `CostModel`; from version 2

    @classmethod
    def of(cls, spec: SideSpec) -> "SideProfile":
        costs = spec.costs
        return cls(costs.by_rows.points, costs.copy.points, spec.token_bytes, key_seconds=costs.key_seconds)

    def costs(self) -> CostModel:
        return CostModel(CostCurve(self.forward), self.key_seconds, CostCurve(self.copy))


@dataclass
class PoolProfile:
    source: str  # the models and hardware, in words
    draft: SideProfile
    target: SideProfile
    driver_seconds: float | None = None  # the driver's CPU time for a request's round, if measured; from version 2

    @property
    def sides(self) -> tuple[SideProfile, SideProfile]:
        return self.draft, self.target

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(_FORMAT.stamp(asdict(self))) + "\n")

    @classmethod
    def read(cls, path: Path) -> "PoolProfile":
        stored = _FORMAT.read(path)
        try:
            profile = cls(stored["source"], SideProfile(**stored["draft"]), SideProfile(**stored["target"]))
            check_types(stored, {"driver_seconds": float | None}, path)
            profile.driver_seconds = stored.get("driver_seconds")
            for side in profile.sides:
                check_types(asdict(side), {"token_bytes": int, "key_seconds": float}, path)
                for points in (side.forward, side.copy, side.activity):
                    CostCurve.checked(points)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid pool profile: {error!r}") from error
        return profile
