"""Builds the native extensions. None links against torch, so one build serves every torch."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "runtime.kernels._cpu",
            sorted(glob("csrc/cpu/*.cpp")),
            depends=glob("csrc/cpu/*.h"),
            cxx_std=17,
            # Only explicit fused multiply-adds, so that every tile shape rounds alike.
            extra_compile_args=["-O3", "-fopenmp", "-ffp-contract=off", "-Wno-psabi", "-Wno-maybe-uninitialized"],
            extra_link_args=["-fopenmp"],
        )
    ]
)
