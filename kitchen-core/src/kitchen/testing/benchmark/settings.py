"""What a user chooses about a run."""

from dataclasses import dataclass

import torch

from kitchen.testing.scope import listed_names

CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to run the rows.

    Attributes:
        dtypes: Each row runs once for each.
        device: Where the tensors live.
        backends: Allow only these, as `kitchen.use` does. Empty leaves the choice to Kitchen.
        threads: PyTorch's thread count during the run. None keeps it.
        without: The names of peers to leave out.
        rounds: The least number of samples of each contender.
        seconds: A row takes more samples until it has spent this long on them.
        long_seconds: A long row stops short of `rounds` rather than spend more than this.
    """

    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
    device: torch.device = CPU
    backends: tuple[str, ...] = ()
    threads: int | None = None
    without: frozenset[str] = frozenset()
    rounds: int = 9
    seconds: float = 0.5
    long_seconds: float = 10

    def __post_init__(self) -> None:
        # One value may stand for a collection, and a string for a device.
        values = {
            "dtypes": tuple(listed_names(self.dtypes)),
            "device": torch.device(self.device),
            "backends": tuple(listed_names(self.backends)),
            "without": frozenset(listed_names(self.without)),
        }
        vars(self).update(values)


QUICK = Settings(without=frozenset({"compile"}), rounds=5, seconds=0.3, long_seconds=3)
