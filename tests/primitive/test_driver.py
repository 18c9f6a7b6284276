"""What the launch of an instance asks of the driver, with the mock of typed_driver.cc."""

import subprocess
from pathlib import Path

from support import emulation
from support.helpers import ROOT, needs_nvrtc

from jaxkern._jit import emulator, nvrtc

pytestmark = needs_nvrtc
PORTABLE = """load portable
find b
allow 1000
launch 131 blocks of 256, 1000 bytes, clusters of 1, stream 5, parameter 8
"""
EXPECTED = {
    # Each axis of the tensor map has its size, its stride in bytes, and its extent in a tile.
    90: """map 8/2/64 100/48/64 3/16/1 4/4800/1 1/19200/1
map 4/4/32 3/16/64 2/48/1 1/96/1 6/96/1
load hopper
find a
allow 2000
launch 132 blocks of 384, 2000 bytes, clusters of 2, stream 5, parameter 7
launch 131 blocks of 384, 2000 bytes, clusters of 1, stream 5, parameter 8
""",
    86: PORTABLE,
    120: PORTABLE,
    75: "the program has no kernels for this sm_75 card; trace it again on this machine\n",
}


def test_each_card_gets_its_own_instance(tmp_path):
    folders = ROOT / "ffi", emulation.FOLDERS[0], *nvrtc.header_dirs()
    command = [*emulator.local_compiler().command, "-std=c++20", "-w", "-rdynamic"]
    command += [*(f"-I{folder}" for folder in folders), '-DJAXKERN_HEADERS_DIGEST="digest"']
    source = Path(__file__).with_name("typed_driver.cc")
    subprocess.run([*command, source, "-ldl", "-o", tmp_path / "driver"], check=True)
    for card, expected in EXPECTED.items():
        assert subprocess.check_output([tmp_path / "driver", str(card)], text=True) == expected
