"""train_lm.py as two processes on loopback, killed and resumed."""

import re

import jax
import numpy as np
import pytest
import train_lm
from support.helpers import ON_GPU
from support.processes import DEVICES, outputs_of, start_two

SIZES = ["--steps=40", "--length=16", "--width=64", "--layers=1", "--vocabulary=264"]


def held_out_losses(output):
    return {
        int(step): float(loss)
        for step, loss in re.findall(r"step +(\d+) .* held out +(\S+)", output)
    }


@pytest.mark.slow
def test_two_processes_that_are_killed_and_resumed_get_the_losses_of_one(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(
        "Café au lait,\n\n  naïve words: 12345!\n" * 300, "utf-8"
    )
    folder, shared = tmp_path / "saved", [*SIZES, "--no-comparison", "--text", str(text)]
    arguments = [
        train_lm.__file__,
        *shared,
        "--batch",
        "1",
        "--parameter-shards",
        str(DEVICES),
        "--checkpoints",
        str(folder),
        "--save-every",
        "4",
    ]

    processes, before = start_two(*arguments), ""
    try:
        for line in processes[0].stdout:
            if 16 in held_out_losses(before := before + line):
                break
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    after = outputs_of(start_two(*arguments))[0]
    assert 12 <= int(re.search(r"resumed after step (\d+)", after)[1]) < 40

    alone = [*shared, "--batch", str(DEVICES // jax.device_count())]
    train_lm.main(alone)
    expected = held_out_losses(capsys.readouterr().out)
    found = held_out_losses(before) | held_out_losses(after)
    assert len(expected) == 6
    np.testing.assert_allclose(
        [found[step] for step in expected], list(expected.values()), rtol=2e-2 if ON_GPU else 2e-4
    )

    with pytest.raises(SystemExit):
        train_lm.main([*alone, "--width", "128", "--checkpoints", str(folder)])
    assert "holds another run, with width 64, not 128" in capsys.readouterr().err
