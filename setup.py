"""Builds the native extensions. None links against torch, so one build serves every torch."""

import json
import os
import re
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


def find_cuda() -> Path | None:
    """The toolkit's folder. The nvcc on the path can be a wrapper that lies elsewhere."""
    if os.environ.get("OUTRIDER_CUDA") == "0":
        return None
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    for home in map(Path, filter(None, [*homes, *sorted(glob("/usr/local/cuda-*"), reverse=True)])):
        if (home / "bin/nvcc").exists() and (home / "include/cuda_runtime_api.h").exists():
            return home
    return None


def compile_kernel(nvcc: Path, output: Path) -> str | None:
    """Returns why it could not, if so."""
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if not (release := re.search(r"release (\d+)\.(\d+)", banner)):
        return f"{nvcc} does not report its release"
    version = int(release[1]), int(release[2])
    if version < (11, 8):
        return f"{nvcc} is {release[0]}, and 11.8 or newer is needed"
    # Machine code for Ampere to Hopper, and PTX that later cards compile for themselves.
    targets = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
    if version >= (12, 8):  # Blackwell gets machine code too, since a driver refuses the PTX of a newer toolkit.
        targets += ["-gencode=arch=compute_100,code=sm_100", "-gencode=arch=compute_120,code=sm_120"]
    flags = ["-O3", "-std=c++17", "-Xcompiler=-fPIC", *targets]
    if subprocess.run([nvcc, *flags, "-c", "csrc/dma/kv_copy.cu", "-o", output]).returncode:
        return f"{nvcc} failed, as it does with a host compiler that is too new for it"
    return None


# These are the flags in /proc/cpuinfo that each x86 table of CPU kernels needs. The fastest table is first.
AVX512 = {"avx512bw", "avx512dq", "avx512vl"}
CPU_NEEDS = {
    "avx512bf16": AVX512 | {"avx512_vnni", "avx512_bf16"},
    "avx512vnni": AVX512 | {"avx512_vnni"},
    "avx512": AVX512,
    "avx2vnni": {"avx_vnni"},
    "avx2": {"avx2", "fma"},
    "portable": set(),
}


def is_needed(source: str) -> bool:
    """With OUTRIDER_CPU=native, only this processor's fastest table of kernels is built."""
    if os.environ.get("OUTRIDER_CPU") != "native" or "/isa_" not in source:
        return True
    flags = set(Path("/proc/cpuinfo").read_text().split())
    fastest = next(name for name, needs in CPU_NEEDS.items() if needs <= flags)
    has_old_compiler_fallback = (fastest, source) == ("avx2vnni", "csrc/cpu/isa_avx2.cpp")  # GCC 10 lacks AVX-VNNI.
    return source == f"csrc/cpu/isa_{fastest}.cpp" or has_old_compiler_fallback


def extension(name: str, folder: str, compile_args: tuple[str, ...] = (), link_args: tuple[str, ...] = ()) -> Extension:
    return Pybind11Extension(
        name,
        sorted(path for path in glob(f"{folder}/*.cpp") if "cuda" not in path and is_needed(path)),
        depends=glob(f"{folder}/*"),
        cxx_std=17,
        extra_compile_args=["-O3", *compile_args],
        extra_link_args=list(link_args),
    )


# The C interface is a plain shared library. It finds libpython at run time, so it builds where there is none.
C_LIBRARY = Extension(
    "runtime.embed.liboutrider",
    sorted(glob("csrc/embed/*.cpp")),
    depends=glob("csrc/embed/*"),
    libraries=["dl"],
    extra_compile_args=["-std=c++17", "-fvisibility=hidden", "-g0"],
    extra_link_args=["-pthread", "-Wl,-soname,liboutrider.so", "-Wl,--no-undefined"],
)


class Build(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith("liboutrider"):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def run(self) -> None:
        super().run()
        include = Path(self.get_ext_fullpath(C_LIBRARY.name)).with_name("include")
        include.mkdir(exist_ok=True)
        for header in ("outrider.h", "outrider.hpp"):
            self.copy_file(f"csrc/embed/{header}", str(include))

    def build_extension(self, ext: Extension) -> None:
        if ext.name.endswith("_dma"):
            self.add_cuda(ext)
        super().build_extension(ext)

    def add_cuda(self, ext: Extension) -> None:
        """Only moving KV on a GPU needs it, so without it the rest is built, and the extension records why."""
        kernel = Path(self.build_temp, "kv_copy.o")
        kernel.parent.mkdir(parents=True, exist_ok=True)
        cuda = find_cuda()
        if reason := compile_kernel(cuda / "bin/nvcc", kernel) if cuda else "no CUDA toolkit was used":
            print(f"warning: building without CUDA, since {reason}", file=sys.stderr)
            ext.define_macros.append(("OUTRIDER_NO_CUDA_REASON", json.dumps(reason)))
            return
        ext.sources.append("csrc/dma/cuda_link.cpp")
        ext.define_macros.append(("OUTRIDER_CUDA", None))
        ext.include_dirs.append(str(cuda / "include"))
        ext.library_dirs += [str(cuda / "lib64"), str(cuda / "lib")]
        ext.extra_objects.append(str(kernel))
        ext.libraries += ["cudart_static", "rt", "dl"]


class BuildWithBenchmarks(build_py):
    """They go inside `runtime`, where `outrider bench` finds them, so that no top-level `bench` is installed."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            folder = Path(self.build_lib, "runtime/_benchmarks/bench")
            left_out = shutil.ignore_patterns("__pycache__", "models")  # `models` is a link into `runtime`.
            shutil.copytree("bench", folder, ignore=left_out, dirs_exist_ok=True)


ParallelCompile().install()
# Only explicit fused multiply-adds, so that every tile shape rounds alike. GCC's own AVX-512 header warns.
CPU_FLAGS = ("-fopenmp", "-ffp-contract=off", "-Wno-psabi", "-Wno-maybe-uninitialized", "-Wno-uninitialized")

setup(
    ext_modules=[
        extension("runtime.kernels._cpu", "csrc/cpu", CPU_FLAGS, ("-fopenmp",)),
        extension("runtime.model._staging", "csrc/staging"),
        extension("runtime.paged_kv._dma", "csrc/dma", link_args=("-pthread",)),
        extension("runtime.executor.processes._ipc", "csrc/ipc"),
        C_LIBRARY,
    ],
    cmdclass={"build_ext": Build, "build_py": BuildWithBenchmarks},
)
