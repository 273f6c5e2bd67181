"""How much of this machine's time its hypervisor gave to others."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class CoreTime(NamedTuple):
    """The time for which the cores had work, and the part of it in which the hypervisor ran something else."""

    wanted: int
    stolen: int

    @staticmethod
    def now() -> CoreTime:
        user, nice, system, _, _, interrupts, deferred, steal = map(int, Path("/proc/stat").read_text().split()[1:9])
        return CoreTime(user + nice + system + interrupts + deferred + steal, steal)

    def since(self, start: CoreTime) -> CoreTime:
        return CoreTime(self.wanted - start.wanted, self.stolen - start.stolen)

    def plus(self, other: CoreTime) -> CoreTime:
        return CoreTime(self.wanted + other.wanted, self.stolen + other.stolen)

    def stolen_share(self) -> float:
        """The kernel counts in hundredths of a second, so a few of them prove nothing, and give 0."""
        return 0 if self.stolen < 3 else self.stolen / self.wanted


AT_START = CoreTime.now()
