"""What a run of the bench finds."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    plain_seconds: float
    floor_seconds: float | None
    scratch_bytes: int
    plain_scratch_bytes: int
    each_plain_seconds: list[float]
    peer_seconds: dict[str, float]
    peer_failures: dict[str, str]

    @property
    def speedup(self) -> float:
        return self.plain_seconds / self.seconds

    @property
    def share_of_limit(self) -> float | None:
        return self.floor_seconds and self.floor_seconds / self.seconds


@dataclasses.dataclass(frozen=True)
class Figures:
    device: str
    jax_version: str
    copy_bytes_per_second: float
    exponentials_per_second: float
    flops_per_second: float
    rows: list[Row]
    failures: list[str]
