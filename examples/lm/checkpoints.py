"""Saves and restores a run with Orbax, which writes each checkpoint atomically."""

from pathlib import Path
from typing import Any

import jax

_VERSION = 1
_MAX_TO_KEEP = 2
_METADATA = "facts"  # The item's name is part of the format.


class Checkpoints:
    """`run` describes what is trained. A folder that holds another run is refused."""

    def __init__(self, folder: Path, every: int, run: dict[str, Any]) -> None:
        import orbax.checkpoint as ocp  # The import takes seconds, so it is done only if needed.

        self.every, self._run, self._args = every, {"version": _VERSION, **run}, ocp.args
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_MAX_TO_KEEP, enable_async_checkpointing=False
        )
        try:
            self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
            self._latest = self._manager.latest_step()
            if self._latest is None:
                return
            wanted = ocp.args.Composite(**{_METADATA: ocp.args.JsonRestore()})
            self._metadata = self._manager.restore(self._latest, args=wanted)[_METADATA]
        except (OSError, KeyError) as error:
            raise ValueError(f"{folder} is no folder of checkpoints: {error}") from None
        saved = self._metadata["run"]
        differences = [
            f"{k} {saved.get(k)}, not {v}" for k, v in self._run.items() if saved.get(k) != v
        ]
        if differences:
            raise ValueError(f"{folder} holds another run, with {'; '.join(differences)}")

    def restore(self, like: Any) -> tuple[int, Any, list[float]] | None:
        """The latest step, its state sharded as `like` is, and the held-out losses so far."""
        if self._latest is None:
            return None
        wanted = self._args.Composite(state=self._args.StandardRestore(_by_name(like)))
        found = self._manager.restore(self._latest, args=wanted)["state"]
        state = jax.tree.unflatten(
            jax.tree.structure(like), [found[name] for name in _by_name(like)]
        )
        return self._latest, state, self._metadata["losses"]

    def save(self, step: int, state: Any, losses: list[float]) -> None:
        items = {
            "state": self._args.StandardSave(_by_name(state)),
            _METADATA: self._args.JsonSave({"run": self._run, "losses": losses}),
        }
        self._manager.save(step, args=self._args.Composite(**items), force=True)


def _by_name(tree: Any) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}
