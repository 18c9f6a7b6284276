"""Saves and restores a run with Orbax, which writes each checkpoint atomically."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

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
            steps = sorted(self._manager.all_steps(), reverse=True)
        except OSError as error:
            raise ValueError(f"{folder} is no folder of checkpoints: {error}") from None
        self._folder = folder
        self._damaged: dict[int, str] = {}
        self._metadata = {}  # Of each checkpoint that has it, from the newest on.
        wanted = ocp.args.Composite(**{_METADATA: ocp.args.JsonRestore()})
        for step in steps:
            with self._noting_damage(step):
                metadata = self._manager.restore(step, args=wanted)[_METADATA]
                self._metadata[step] = dict(metadata["run"]), list(metadata["losses"])
        if steps and not self._metadata:
            raise ValueError(f"{folder} is no folder of checkpoints: {self._damaged[steps[0]]}")
        for saved, _ in self._metadata.values():
            differences = [
                f"{k} {saved.get(k)}, not {v}" for k, v in self._run.items() if saved.get(k) != v
            ]
            if differences:
                raise ValueError(f"{folder} holds another run, with {'; '.join(differences)}")

    @contextlib.contextmanager
    def _noting_damage(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, some of them bare.
            self._damaged[step] = str(error).strip().partition("\n")[0][:200]

    def restore(self, like: Any) -> tuple[int, Any, list[float]] | None:
        """The latest intact step, its state sharded as `like` is, and its held-out losses."""
        if not self._metadata:
            return None
        wanted = self._args.Composite(state=self._args.StandardRestore(_by_name(like)))
        for step, (_, losses) in self._metadata.items():
            with self._noting_damage(step):
                found = self._manager.restore(step, args=wanted)["state"]
                leaves = [found[name] for name in _by_name(like)]
            if step not in self._damaged:
                self._set_aside_damaged(step)
                return step, jax.tree.unflatten(jax.tree.structure(like), leaves), losses
        reasons = "; ".join(f"step {step}: {reason}" for step, reason in self._damaged.items())
        raise SystemExit(f"every checkpoint in {self._folder} is damaged. {reasons}")

    def _set_aside_damaged(self, intact_step: int) -> None:
        """Orbax would not save those steps again, and would count them among the ones to keep."""
        newer = sorted(step for step in self._damaged if step > intact_step)
        for step in newer if jax.process_index() == 0 else ():
            kept = Path(tempfile.mkdtemp(prefix=f"damaged-{step}-", dir=self._folder))
            (self._folder / str(step)).rename(kept / "checkpoint")
            print(
                f"the checkpoint of step {step} is damaged ({self._damaged[step]}); it was moved "
                f"to {kept}, and that of step {intact_step} is used"
            )
        if newer:
            multihost_utils.sync_global_devices("set aside damaged checkpoints")
            self._manager.reload()

    def save(self, step: int, state: Any, losses: list[float]) -> None:
        items = {
            "state": self._args.StandardSave(_by_name(state)),
            _METADATA: self._args.JsonSave({"run": self._run, "losses": losses}),
        }
        self._manager.save(step, args=self._args.Composite(**items), force=True)


def _by_name(tree: Any) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}
