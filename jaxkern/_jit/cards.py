"""The kinds of card that kernel templates are planned and compiled for."""

import dataclasses
import os

from jaxkern import _gpu

# The KiB of shared memory that a block can have, from CUDA's programming guide. Every other card
# from sm_80 on has 99 or more.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99
MULTIPROCESSORS = 132  # An H100 has these. Another card's waves are filled a little less evenly.


@dataclasses.dataclass(frozen=True)
class Card:
    """What a plan may count on.

    Attributes:
      consumers: how many warpgroups of a block can hold accumulators. It takes Hopper's
        `setmaxnreg` to give two of them enough registers.
      has_wgmma: whether kernels use Hopper's wgmma and TMA, or else `mma.sync` and `cp.async`.
      is_portable: whether its kernels carry PTX, so that every later card can run them too.
    """

    capability: int
    shared_bytes: int
    consumers: int = 1
    has_wgmma: bool = False
    is_portable: bool = False

    @property
    def has_clusters(self) -> bool:
        """Dependent launches came with them."""
        return self.capability >= 90

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' * self.has_wgmma}"


HOPPER = Card(90, _SHARED_KIB[90] << 10, consumers=2, has_wgmma=True)
PORTABLE = Card(_gpu.OLDEST_CAPABILITY, _LEAST_SHARED_KIB << 10, is_portable=True)


def of_capability(capability: int) -> Card:
    if os.environ.get("JAXKERN_MMA_SYNC") == "1":  # Tests other cards' code on a Hopper card.
        return Card(capability, _LEAST_SHARED_KIB << 10)
    if capability == HOPPER.capability:
        return HOPPER
    return Card(capability, _SHARED_KIB.get(capability, _LEAST_SHARED_KIB) << 10)


def wanted(is_export: bool = False) -> list[Card]:
    """This machine's cards. A program that may run elsewhere also gets kernels for any card."""
    local = [of_capability(capability) for capability in _gpu.capabilities()]
    return local if local and not is_export else list(dict.fromkeys([*local, HOPPER, PORTABLE]))
