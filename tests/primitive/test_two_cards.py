"""Kernels and host functions on two cards, with the mock driver of mock_driver.cc."""

import subprocess
from pathlib import Path

import pytest
from support.helpers import ROOT

from jaxkern._jit import emulator
from jaxkern._jit.compiler import INCLUDE_DIR

HOST_FUNCTION = """
#define JAXKERN_HOSTED
#include <jaxkern/host_entry.h>
inline int& calls() { static int count; return count; }
JAXKERN_HOST_ENTRY(jaxkern::abi::HostCall* call) {
  jaxkern::for_each_item(call, false, true, [&](long long) {
    reinterpret_cast<void (*)()>(call->arrays[1])();
    *static_cast<int*>(call->arrays[0]) = ++calls();
  });
}"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock")
    command = [*emulator.local_compiler().command, "-std=c++20", "-w", f"-I{INCLUDE_DIR}"]
    library = ["-x", "c++", "-", "-shared", "-fPIC", "-fvisibility=hidden", "-o", folder / "f.so"]
    subprocess.run([*command, *library], input=HOST_FUNCTION, text=True, check=True)
    sources = [Path(__file__).with_name("mock_driver.cc"), ROOT / "ffi/runtime/library.cc"]
    flags = [f"-I{ROOT / 'ffi'}", "-rdynamic", "-ldl", "-pthread"]
    subprocess.run([*command, *sources, *flags, "-o", folder / "driver"], check=True)
    return folder


@pytest.mark.quick(4)
@pytest.mark.parametrize("call", ["load", "launch", "unload", "synchronise"])
def test_a_busy_card_holds_up_no_other_and_shares_no_state(built, call):
    command = [built / "driver", call, built / "f.so"]
    output = subprocess.check_output(command, text=True, timeout=60)  # A deadlock ends here.
    # Each card's launches, the modules that it keeps, and its count of the function's calls.
    assert output.splitlines() == ["300 256 300"] * 2
