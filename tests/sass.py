"""Finds a hazard in Hopper's machine code (SASS) that Triton and ptxas let through (triton#9433).

A warp-group matmul (`HGMMA`) runs in the background and reads its registers until a wait says that it has ended.
An instruction that writes one of those registers before the wait silently changes the result.
"""

import re
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_LEFT_OPERAND_REGISTERS = 4
_MOST_GROUPS = 8  # So many groups are told apart in flight. Older ones are merged, so that a loop with no wait ends.


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    opcode: str
    operands: list[str]


def parse(sass):
    return [
        Instruction(int(address, 16), bool(predicate), opcode, [each.strip() for each in operands.split(",")])
        for address, predicate, opcode, operands in _LINE.findall(sass)
    ]


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()


def _held_by(matmul):
    """The registers of its accumulator, and of its left operand unless that lies in shared memory."""
    columns = int(re.search(r"\.64x(\d+)x", matmul.opcode)[1])
    return _registers(matmul.operands[0], columns // 2) | _registers(matmul.operands[1], _LEFT_OPERAND_REGISTERS)


def _written_by(instruction):
    name, *modifiers = instruction.opcode.split(".")
    count = 1
    if name == "LDSM" and modifiers[-1] in ("2", "4"):
        count = int(modifiers[-1])
    elif name == "HMMA" or "128" in modifiers:
        count = 4
    elif name in ("CS2R", "DADD", "DMUL", "DFMA") or any(each.endswith(("64", "WIDE")) for each in modifiers):
        count = 2
    # Shuffles, atomics, and logic that also sets a predicate, name the predicate first.
    has_two_results = name in ("SHFL", "LOP3", "ATOM", "ATOMG") and instruction.operands[0].startswith("P")
    return _registers(instruction.operands[has_two_results], count)


def _successors(instruction, following):
    name = instruction.opcode.split(".")[0]
    assert name not in ("CALL", "RET", "BRX"), f"the paths through {instruction} cannot be followed"
    if name == "BRA":
        is_conditional = instruction.is_predicated or len(instruction.operands) > 1
        return [int(instruction.operands[-1], 16), *([following] if is_conditional else [])]
    return [] if name == "EXIT" and not instruction.is_predicated else [following]


def early_writes(sass):
    """The addresses of the instructions that, on some path, write a register of a matmul that is still running."""
    instructions = {instruction.address: instruction for instruction in parse(sass)}
    if not any("GMMA" in instruction.opcode for instruction in instructions.values()):
        return []
    # A state is an address, the registers of each committed group in flight, and those of the group not yet committed.
    pending, seen, found = [(0, (), frozenset())], set(), set()
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        address, groups, uncommitted = state
        instruction = instructions[address]
        if "GMMA" in instruction.opcode:
            uncommitted |= _held_by(instruction)
            if instruction.operands[-1] == "gsb0":
                groups, uncommitted = (*groups, uncommitted), frozenset()
            if len(groups) > _MOST_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR") and not instruction.is_predicated:
            left_running = int(instruction.operands[1], 16)
            groups = groups[-left_running:] if left_running else ()
        elif _written_by(instruction) & uncommitted.union(*groups):
            found.add(address)
        pending += [(successor, groups, uncommitted) for successor in _successors(instruction, address + 16)]
    return sorted(found)
