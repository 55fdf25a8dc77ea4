"""Runs the PTX that Triton generates, on host memory, for kernels that round exactly.

Unlike Triton's interpreter, this sees the order in which the compiled code adds. A program's
threads are the elements of NumPy arrays and go in step, so it cannot see a missing barrier.
"""

import ctypes
import functools
import itertools
import operator
import re
from collections import namedtuple

import ml_dtypes
import numpy as np

Instruction = namedtuple("Instruction", "negated guard words operands")

_LOWEST, _HIGHEST = 4096, 1 << 47  # addresses
_HOST = np.frombuffer((ctypes.c_uint8 * (_HIGHEST - _LOWEST)).from_address(_LOWEST), np.uint8)
_TYPES = {
    **{f"{a}{8 * n}": np.dtype(f"{b}{n}") for a, b in ["bu", "uu", "si"] for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}


def _fma(a, b, c):
    """The product is exact in float64. An inexact sum is made odd, so that it is never a tie."""
    product = a.astype(np.float64) * b
    result = product + c
    added = result - product
    lost = (product - (result - added)) + (c - added)
    moves = (np.abs(lost) > 0) & (result.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(result, lost * np.inf), result).astype(np.float32)


_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": np.fmax,
    "min": np.fmin,
    "rem": np.fmod,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "popc": np.bitwise_count,
    "fma": _fma,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
}


def run(binary, grid, arguments):
    """`arguments` are the bits of the kernel's parameters."""
    names, code, labels = _parse(binary.asm["ptx"])
    parameters = dict(zip(names, [*arguments, 0, 0], strict=True))  # and two scratch pointers
    with np.errstate(all="ignore"):
        for place in itertools.product(*map(range, (*grid, 1, 1)[:3])):
            _Program(binary.metadata, parameters, place).run(code, labels)


@functools.cache
def _parse(ptx):
    head, body = re.sub(r"//.*", "", ptx).split(".entry")[1].split("\n{", 1)
    code, labels = [], {}
    for line in re.split(r"[\n;]", re.split(r"\.(?:file|section)\s", body)[0]):
        line = line.strip().lstrip("{} \t")
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and line[0] != ".":
            negated, guard, name, rest = re.match(r"(?:@(!?)(\S+)\s+)?(\S+)(.*)", line).groups()
            operands = [
                re.findall(r"[^{},\s]+", each) if each[0] == "{" else each
                for each in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)
            ]
            code.append(Instruction(bool(negated), guard, name.split("."), operands))
    return re.findall(r"\w+_param_\d+", head), code, labels


def _as_bits(values):
    if values.dtype.kind in "iub":
        return values.astype(np.uint64)
    return values.view(f"u{values.itemsize}").astype(np.uint64)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


class _Program:
    """A method named for an instruction takes the words of its name, and then its operands."""

    def __init__(self, metadata, parameters, place):
        self.thread = np.arange(32 * metadata.num_warps)
        self.lane, self.first_lane = self.thread % 32, self.thread // 32 * 32
        self.shared = np.random.default_rng(0).integers(0, 256, metadata.shared, np.uint8)
        self.parameters, self.copies = parameters, [[]]  # groups that have not arrived yet
        known = {"global_smem": 0, **{f"%ctaid.{a}": i for a, i in zip("xyz", place, strict=True)}}
        self.registers = {name: self.each(number) for name, number in known.items()}
        self.registers["%tid.x"] = _as_bits(self.thread)

    def run(self, code, labels):
        """Where threads part, those that are furthest behind go first."""
        places = np.zeros_like(self.thread)
        while (place := places.min()) < len(code):
            negated, guard, words, operands = code[place]
            self.active = places == place
            places += self.active
            if guard:
                self.active &= self.get(guard, "pred") != negated
            if words[0] in ("bra", "ret"):
                places[self.active] = labels[operands[0]] if operands else len(code)
            elif words[0] != "bar":
                getattr(self, f"do_{words[0]}", self.compute)(words, *operands)

    def each(self, number):
        return np.full(len(self.thread), number % (1 << 64), np.uint64)

    def get(self, operand, kind="b64"):
        if operand not in self.registers:
            number = re.sub(r"^0[fd]", "0x", operand.rstrip("U"), flags=re.I)
            self.registers[operand] = self.each(0xBAD0BAD0 if "%" in operand else int(number, 0))
        bits, dtype = self.registers[operand], _TYPES[kind]
        return bits & 1 == 1 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, operand, values):
        if operand != "_":
            self.registers[operand] = np.where(self.active, _as_bits(values), self.get(operand))

    def address(self, operand, kind):
        terms = re.findall(r"[^][+\s]+", operand)
        return sum(self.get(term, kind) for term in terms).astype(np.int64)

    def locate(self, words, operand, size, threads):
        is_shared = any("shared" in word for word in words)
        starts = self.address(operand, "u32" if is_shared else "u64")[threads, None]
        assert not (starts % size).any(), "a misaligned address"
        memory, first = (self.shared, 0) if is_shared else (_HOST, _LOWEST)
        return memory, starts - first + np.arange(size)

    def read(self, words, operand, size, threads):
        found = np.zeros((len(self.thread), size), np.uint8)
        found[threads] = operator.getitem(*self.locate(words, operand, size, threads))
        return found

    def compute(self, words, target, *sources):
        assert not {"hi", "approx", "full", "ftz", "sat", "cc"} & set(words), words
        values = [self.get(source, words[-1]) for source in sources]
        if "wide" in words:
            values = [*map(_as_bits, values[:2]), *map(self.get, sources[2:])]
        self.put(target, _PLAIN[words[0]](*values))

    def do_ld(self, words, targets, source):
        dtype, targets = _TYPES[words[-1]], _listed(targets)
        if "param" in words:
            found = self.each(self.parameters[source[1:-1]])[:, None]
        else:
            found = self.read(words, source, dtype.itemsize * len(targets), self.active)
        for target, values in zip(targets, found.view(dtype).T, strict=False):
            self.put(target, values.copy())

    def do_st(self, words, target, sources):
        values = np.stack([self.get(x, words[-1]) for x in _listed(sources)], 1).view(np.uint8)
        memory, places = self.locate(words, target, values.shape[1], self.active)
        memory[places] = values[self.active]

    def do_cp(self, words, *operands):
        if "commit_group" in words:
            self.copies.append([])
        elif "wait_group" in words:
            while len(self.copies) > 1 + int(operands[0]):
                for places, values in self.copies.pop(0):
                    self.shared[places] = values
        else:
            target, source, size, read = (*operands, operands[2])[:4]
            reads = self.active & (self.get(read, "u32") > 0)
            values = self.read([], source, int(size, 0), reads)
            _, places = self.locate(words, target, int(size, 0), self.active)
            self.copies[-1].append((places, values[self.active]))

    def matrix_places(self, words, operand, index):
        rows, first = self.address(operand, "u32"), self.first_lane + 8 * index
        if "trans" in words:
            halves = [rows[first + self.lane % 4 * 2 + i] + self.lane // 4 * 2 for i in (0, 1)]
            return np.stack([half + byte for half in halves for byte in (0, 1)], 1)
        return (rows[first + self.lane // 4] + self.lane % 4 * 4)[:, None] + np.arange(4)

    def do_ldmatrix(self, words, targets, source):
        for index, target in enumerate(targets):
            self.put(target, self.shared[self.matrix_places(words, source, index)].view("u4")[:, 0])

    def do_stmatrix(self, words, target, sources):
        for index, source in enumerate(sources):
            self.shared[self.matrix_places(words, target, index)] = self.bytes(source)

    def bytes(self, operand):
        return self.get(operand, "u32")[:, None].view(np.int8).astype(np.int32)

    def do_mma(self, words, targets, left, right, sums):
        assert "m16n8k32" in words, words
        a, b = ([self.bytes(x).reshape(-1, 8, 16) for x in side] for side in (left, right))
        products = np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.block(b).transpose(0, 2, 1)
        for index, total in enumerate([self.get(each, "s32") for each in sums]):
            row, column = self.lane // 4 + index // 2 * 8, self.lane % 4 * 2 + index % 2
            self.put(targets[index], total + products[self.thread // 32, row, column])

    def do_dp4a(self, _, target, left, right, total):
        self.put(target, (self.bytes(left) * self.bytes(right)).sum(1) + self.get(total, "s32"))

    def do_shfl(self, words, target, source, distance, *_):
        lane, by = self.lane, self.get(distance, "s32")
        other = {"bfly": lane ^ by, "idx": by & 31, "up": np.where(lane < by, lane, lane - by)}
        self.put(target, self.get(source)[self.first_lane + other[words[2]]])

    def do_redux(self, words, target, source, _):
        combine = {"add": np.sum, "max": np.max, "min": np.min}[words[2]]
        self.put(target, combine(self.get(source, words[-1]).reshape(-1, 32), 1).repeat(32))

    def do_mov(self, words, targets, sources):
        values = np.stack([self.get(x, self.piece(words, sources)) for x in _listed(sources)], 1)
        pieces = values.view(_TYPES[self.piece(words, targets)]).T
        for target, piece in zip(_listed(targets), pieces, strict=True):
            self.put(target, piece.copy())

    def piece(self, words, operands):
        count = len(_listed(operands))
        return words[-1] if count == 1 else f"b{int(words[-1][1:]) // count}"

    def do_cvt(self, words, target, *sources):
        values = np.stack([self.get(each, words[-1]) for each in reversed(sources)], 1)
        values = np.ceil(values) if "rpi" in words else values
        results = values.astype(_TYPES[words[-2].removesuffix("x2")])
        self.put(target, (results.view("u4") if len(sources) > 1 else results)[:, 0])

    def do_selp(self, _, target, then, otherwise, test):
        self.put(target, np.where(self.get(test, "pred"), self.get(then), self.get(otherwise)))

    def do_setp(self, words, target, *sources):
        (a, b), test = (self.get(each, words[-1]) for each in sources), words[1]
        is_nan = (a != a) | (b != b)
        holds = test == "num" or (test != "nan" and getattr(operator, test[:2])(a, b))
        self.put(target, np.where(is_nan, test == "nan" or test.endswith("u"), holds))

    def do_prmt(self, _, target, low, high, choices):
        choices = self.get(choices, "s32")[:, None] >> np.arange(0, 16, 4)
        picked = np.take_along_axis(np.hstack([self.bytes(low), self.bytes(high)]), choices & 7, 1)
        self.put(target, np.where(choices & 8, picked >> 7, picked).astype("i1").view("u4")[:, 0])

    def do_bfe(self, words, target, source, start, length):
        values = self.get(source, words[-1])
        spare = 8 * values.itemsize - int(length)
        self.put(target, values << spare - int(start) >> spare)

    def do_shl(self, words, target, source, distance):
        values = self.get(source, words[-1])
        by = np.minimum(self.get(distance, "u32"), 64).astype(values.dtype)
        self.put(target, values << by if words[0] == "shl" else values >> by)

    do_shr = do_shl
