"""The CPU kernels' machine code, in which a spill halves a matmul's speed and changes none of its results."""

import platform
import re
import subprocess

import pytest

from runtime.kernels import _cpu

MULTIPLY_ADD = re.compile(r"\t(?:vfmadd231ps|vdpbf16ps) ")
SPILL = re.compile(r"\tvmov\w+ +%[yz]mm\d+,\S*\(%r[sb]p\)")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 code")
def test_a_tall_float_tile_keeps_its_sums_in_registers():
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", _cpu.__file__]
    functions = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n\n")
    tall_tiles = [code for code in functions if re.match(r".*multiply_tile<.*, [3-6]>", code)]
    blocks = [block for code in tall_tiles for block in re.split(r"\t(?:j\w+|ret|call)\b", code)]
    inner_loops = [block for block in blocks if len(MULTIPLY_ADD.findall(block)) >= 12]
    assert len(inner_loops) >= 9  # One instruction set has three dtypes and at least three such heights.
    assert not [loop for loop in inner_loops if SPILL.search(loop)]
