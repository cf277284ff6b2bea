"""setup.py builds everything for aarch64, the host of Grace Hopper and Grace Blackwell."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT

COMPILER = ROOT / "tests/native/aarch64-g++"
ELF_MACHINE, AARCH64 = slice(18, 20), (183).to_bytes(2, "little")


def write_stand_ins(folder):
    """They replace the files that this machine has only for its own architecture."""
    (folder / "libcudart_static.a").write_text("!<arch>\n")
    # Debian's pyconfig.h includes one for the target. Both targets have the same sizes and byte order.
    config = f"python{sysconfig.get_python_version()}/pyconfig.h"
    (folder / "aarch64-linux-gnu" / config).parent.mkdir(parents=True)
    (folder / "aarch64-linux-gnu" / config).write_text(f"#include </usr/include/x86_64-linux-gnu/{config}>\n")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it cross-compiles from x86-64")
@pytest.mark.skipif(
    not shutil.which("aarch64-linux-gnu-g++") and not os.environ.get("REQUIRE_CROSS_COMPILER"),
    reason="it needs Debian's g++-aarch64-linux-gnu",
)
def test_every_extension_builds_for_aarch64(tmp_path):
    write_stand_ins(tmp_path)
    environment = {
        **dict.fromkeys(("CC", "CXX"), str(COMPILER)),
        # These replace the flags that this machine's Python was built with.
        **dict.fromkeys(("CFLAGS", "CXXFLAGS"), f"-I{tmp_path}"),
        **dict.fromkeys(("LDSHARED", "LDCXXSHARED"), f"{COMPILER} -shared -L{tmp_path}"),
        "NVCC_APPEND_FLAGS": f"-ccbin {COMPILER} -target-dir x86_64-linux",
    }
    folders = ["--build-lib", tmp_path / "lib", "--build-temp", tmp_path / "objects"]
    command = [sys.executable, "setup.py", "build_ext", *folders]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    machines = {path.name.split(".")[0]: path.read_bytes()[ELF_MACHINE] for path in (tmp_path / "lib").rglob("*.so")}
    assert machines == dict.fromkeys(("_cpu", "_staging", "_dma", "_ipc", "liboutrider"), AARCH64)
    assert "building without CUDA" not in done.stderr or not shutil.which("nvcc"), done.stderr
