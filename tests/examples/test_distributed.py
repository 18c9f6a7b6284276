"""train_lm.py as two processes on loopback, killed and resumed."""

import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import train_lm
from support.helpers import ON_GPU

SIZES = ["--steps=40", "--length=16", "--width=64", "--layers=1", "--vocabulary=264"]


def start_two(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=2")
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [
        sys.executable,
        train_lm.__file__,
        *arguments,
        "--coordinator",
        address,
        "--processes",
        "2",
    ]
    return [
        subprocess.Popen(
            [*command, "--process-id", str(i)],
            env=environment | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for i in range(2)
    ]


def held_out_losses(output):
    return {
        int(step): float(loss)
        for step, loss in re.findall(r"step +(\d+) .* held out +(\S+)", output)
    }


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="its processes run on a CPU")
def test_two_processes_that_are_killed_and_resumed_get_the_losses_of_one(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(
        "Café au lait,\n\n  naïve words: 12345!\n" * 300, "utf-8"
    )
    folder, shared = tmp_path / "saved", [*SIZES, "--no-comparison", "--text", str(text)]
    arguments = [
        *shared,
        "--batch",
        "1",
        "--parameter-shards",
        "4",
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
        for process in processes:
            process.kill()
            process.communicate()
        processes = start_two(*arguments)
        after = [process.communicate(timeout=300)[0] for process in processes][0]  # noqa: RUF015
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], before + after
    assert 12 <= int(re.search(r"resumed after step (\d+)", after)[1]) < 40

    alone = [*shared, "--batch", "1"]
    train_lm.main(alone)
    expected = held_out_losses(capsys.readouterr().out)
    found = held_out_losses(before) | held_out_losses(after)
    assert len(expected) == 6
    np.testing.assert_allclose(
        [found[step] for step in expected], list(expected.values()), rtol=2e-4
    )

    with pytest.raises(SystemExit):
        train_lm.main([*alone, "--width", "128", "--checkpoints", str(folder)])
    assert "holds another run, with width 64, not 128" in capsys.readouterr().err
