"""Counts from the machine code (SASS) of a kernel that was built for an NVIDIA GPU."""

import re
import subprocess
import tempfile

import triton

REGISTERS, SHARED, WARPS, PROGRAMS = 65536, 228 << 10, 64, 32  # of one of Hopper's multiprocessors
COPY_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


def dump(cubin, *options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *options, file.name], text=True)


def instructions(listing):
    """Pairs of an address and an instruction, without its predicate."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([^;]+);", listing)
    return [(int(address, 16), text.strip()) for address, text in lines]


def main_loop(code):
    """The instructions of the longest loop."""
    jumps = ((address, re.match(r"BRA\b.*0x([0-9a-f]+)", text)) for address, text in code)
    loops = [(int(jump[1], 16), address) for address, jump in jumps if jump and int(jump[1], 16) < address]
    first, last = max(loops, key=lambda loop: loop[1] - loop[0], default=(0, -1))
    return [text for address, text in code if first <= address <= last]


def widths(loop, name):
    """How many of these loads or stores move each number of bytes."""
    found = {}
    for opcode, *suffixes in (text.split()[0].split(".") for text in loop):
        if opcode == name:
            size = str(next((COPY_BYTES[suffix] for suffix in suffixes if suffix in COPY_BYTES), 4))
            found[size] = found.get(size, 0) + 1
    return found


def overwritten_inputs(code):
    """Instructions that write to a register which an asynchronous wgmma may still be reading.

    Older assemblers are reported to emit such code. The main loop is followed round once more, into its next turn.
    """
    found = []
    for texts in ([text for _, text in code], 2 * main_loop(code)):
        groups = [set()]  # The inputs of each group that is running, and of the one that is being issued.
        for text in texts:
            opcode, *operands = re.split(r",?\s+", text)
            if "GMMA" in opcode:
                if source := re.fullmatch(r"R(\d+)", operands[1]):
                    groups[-1].update(range(int(source[1]), int(source[1]) + 4))
                if operands[-1] == "gsb0":
                    groups.append(set())
            elif opcode.startswith("WARPGROUP.DEPBAR"):
                groups = groups[-1 - int(operands[-1], 16) :]
            elif set().union(*groups) & _written(opcode, operands):
                found.append(text)
    return found


def _written(opcode, operands):
    results = operands[1:2] if operands and re.fullmatch(r"P\w", operands[0]) and "SETP" not in opcode else operands[:1]
    target = re.fullmatch(r"R(\d+)", results[0]) if results else None
    if target is None:
        return set()
    size = 4 if re.search(r"\.128|LDSM.*\.4", opcode) else 2 if re.search(r"\.64|WIDE|CS2R|LDSM.*\.2", opcode) else 1
    return set(range(int(target[1]), int(target[1]) + size))


def programs(registers, shared, warps):
    """How many fit one multiprocessor. Registers are given out in eights, and each program costs 1 KiB more."""
    return min(REGISTERS // (-(-registers // 8) * 8 * 32 * warps), SHARED // (shared + 1024), WARPS // warps, PROGRAMS)


def counts(cubin):
    code = instructions(dump(cubin, "-sass"))
    loop = main_loop(code)
    opcodes = [text.split()[0].split(".")[0] for text in loop]
    return {
        "instructions": len(loop),
        "barriers": opcodes.count("BAR"),
        "shuffles": opcodes.count("SHFL"),
        "shared_accesses": sum(opcodes.count(name) for name in ("LDS", "STS", "LDSM", "STSM")),
        "wgmma": opcodes.count("HGMMA"),
        "copies": widths(loop, "LDGSTS"),
        "loads": widths(loop, "LDG"),
        "stores": widths(loop, "STG"),
        "overwritten_inputs": overwritten_inputs(code),
    }
