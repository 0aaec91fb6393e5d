"""The loops of `probode.vectors`, spelled out in LLVM's vector type.

Most stretches hold under 50 numbers, and a compiler's vectorised loop spends longer on its
remainder than on those. AVX-512 can mask the remainder off.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from probode.compilation import register

ADD, SUBTRACT, MULTIPLY, DIVIDE, SQRT = 1, 2, 3, 4, 13  # as on a tape

_LANES = 8
_INDEX, _LANE, _FAST = ir.IntType(64), ir.IntType(32), ("contract", "reassoc", "nsz")
_VECTOR = ir.VectorType(ir.DoubleType(), _LANES)
_ZERO, _ALIGNMENT = _VECTOR([0.0] * _LANES), _LANE(8)


def has_lanes() -> bool:
    return "NUMBA_CPU_NAME" not in os.environ and bool(binding.get_host_cpu_features().get("avx512f"))


def spell_out(function: Callable[..., Any]) -> Any:
    """Let compiled code call `function`, and have the CPU compile it as its namesake in `_Writer`."""
    result = types.float64 if function.__annotations__["return"] is float else types.none

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def unpack(kind: Any, value: Any) -> Any:
            if hasattr(kind, "types"):
                return list(map(unpack, kind.types, cgutils.unpack_tuple(builder, value)))
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            is_index = isinstance(kind, types.Integer)
            return context.cast(builder, value, kind, types.int64 if is_index else types.unliteral(kind))

        write = getattr(_Writer(builder), function.__name__)
        return write(*unpack(signature.args[0], arguments[0])) or context.get_dummy_value()

    spelled: Any = intrinsic(lambda typing_context, arguments: (result(arguments), generate))
    return register(function, lambda *values: spelled(values), reorder=False, inline=True)


class _Writer:
    """Writes masked vector code."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def dot(self, x: Any, i: Any, y: Any, j: Any, n: Any) -> Any:
        return self._dots([self._at(x, i)], self._at(y, j), n)[0]

    def mix(self, x: Any, i: Any, keep: Any, y: Any, j: Any, add: Any, n: Any) -> None:
        with self._chunks(n) as (c, mask):
            kept = self._times(self._splat(keep), self._load(self._at(x, i, c), mask))
            total = self._times_plus(self._splat(add), self._load(self._at(y, j, c), mask), kept)
            self._store(total, self._at(x, i, c), mask)

    def product(self, out: Any, left: Any, right: Any, shape: Any, add: Any, reach: Any, rise: Any) -> None:
        builder, (rows, terms, columns) = self.builder, shape
        with self._chunks(columns) as (c, inside), self._blocks(rows, 4) as block:
            targets, added = [self._at(self._row(out, row), c) for row in block], self._splat(add)
            totals = [self._variable(self._load(at, builder.and_(inside, added))) for at in targets]
            weights = [self._row(left, row) for row in block]
            with cgutils.for_range(builder, terms) as loop:
                k = loop.index
                mask = builder.and_(inside, self._below(c, builder.add(reach, builder.mul(k, rise))))
                term = self._load(self._at(self._row(right, k), c), mask)
                for row, total in zip(weights, totals):
                    self._accumulate(total, self._splat(builder.load(self._at(row, k))), term)
            for target, total in zip(targets, totals):
                self._store(builder.load(total), target, inside)

    def reflect(self, x: Any, rows: Any, v: Any, j: Any, n: Any, tau: Any, scale: Any) -> None:
        builder, v = self.builder, self._at(v, j)
        with self._blocks(rows, 2) as block:
            heads = [self._row(x, row) for row in block]
            tails, firsts = [self._at(head, _INDEX(1)) for head in heads], list(map(builder.load, heads))
            factors = []
            for head, first, dot in zip(heads, firsts, self._dots(tails, v, n)):
                projection = self._times(tau, self._times_plus(scale, dot, first))
                builder.store(builder.fsub(first, projection), head)
                factors.append(self._splat(self._times(projection, builder.fneg(scale))))
            with self._chunks(n) as (c, mask):
                term, old = (
                    self._load(self._at(v, c), mask),
                    [self._load(self._at(t, c), mask) for t in tails],
                )
                for tail, factor, values in zip(tails, factors, old):
                    self._store(self._times_plus(factor, term, values), self._at(tail, c), mask)

    def elementwise(self, operation: Any, x: Any, i: Any, a: Any, b: Any, n: Any) -> None:
        builder = self.builder
        writers = {ADD: builder.fadd, SUBTRACT: builder.fsub, MULTIPLY: builder.fmul, DIVIDE: builder.fdiv}
        writers[SQRT] = lambda a, b: self._call("llvm.sqrt.v8f64", _VECTOR, a)

        def operand(strided: Any, c: Any, mask: Any) -> Any:
            data, start, stride = strided
            moves, first = self._splat(builder.trunc(stride, ir.IntType(1))), self._at(data, start)
            at = self._at(first, builder.mul(c, stride))
            return self._load(at, builder.and_(mask, moves), self._splat(builder.load(first)))

        for code, write in writers.items():
            with builder.if_then(builder.icmp_signed("==", operation, _INDEX(code))):  # noqa: SIM117
                with self._chunks(n) as (c, mask):
                    self._store(write(operand(a, c, mask), operand(b, c, mask)), self._at(x, i, c), mask)

    def _dots(self, rows: list[Any], y: Any, n: Any) -> list[Any]:
        totals, start = [self._variable(_ZERO) for _ in rows], ir.DoubleType()(0.0)
        with self._chunks(n) as (c, mask):
            term = self._load(self._at(y, c), mask)
            for row, total in zip(rows, totals):
                self._accumulate(total, self._load(self._at(row, c), mask), term)
        name, sums = "llvm.vector.reduce.fadd.v8f64", map(self.builder.load, totals)
        return [self._call(name, start.type, start, lanes, flags=_FAST) for lanes in sums]

    @contextmanager
    def _chunks(self, n: Any) -> Iterator[Any]:
        """The first index of each chunk, and which of its lanes lie below n."""
        with cgutils.for_range_slice(self.builder, _INDEX(0), n, _INDEX(_LANES)) as (first, _):
            yield first, self._below(first, n)

    @contextmanager
    def _blocks(self, rows: Any, size: int) -> Iterator[list[Any]]:
        """Rows that share each load. A short block repeats its last, so read all before writing any."""
        builder, last = self.builder, self.builder.sub(rows, _INDEX(1))
        with cgutils.for_range_slice(builder, _INDEX(0), rows, _INDEX(size)) as (first, _):
            later = [builder.add(first, _INDEX(k)) for k in range(1, size)]
            yield [first, *(self._call("llvm.smin.i64", _INDEX, row, last) for row in later)]

    def _below(self, first: Any, n: Any) -> Any:
        lanes = ir.VectorType(_INDEX, _LANES)(list(range(_LANES)))
        return self.builder.icmp_signed("<", lanes, self._splat(self.builder.sub(n, first)))

    def _splat(self, value: Any) -> Any:
        one = self.builder.insert_element(ir.VectorType(value.type, _LANES)(None), value, _LANE(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(_LANE, _LANES)(None))

    def _at(self, data: Any, *offsets: Any) -> Any:
        for offset in offsets:
            data = self.builder.gep(data, [offset])
        return data

    def _row(self, strided: Any, row: Any) -> Any:
        data, start, stride = strided
        return self._at(data, start, self.builder.mul(row, stride))

    def _call(self, name: str, result: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments, fastmath=flags)

    def _load(self, pointer: Any, mask: Any, otherwise: Any = _ZERO) -> Any:
        pointer = self.builder.bitcast(pointer, _VECTOR.as_pointer())
        return self._call("llvm.masked.load.v8f64.p0", _VECTOR, pointer, _ALIGNMENT, mask, otherwise)

    def _store(self, value: Any, pointer: Any, mask: Any) -> None:
        pointer = self.builder.bitcast(pointer, _VECTOR.as_pointer())
        self._call("llvm.masked.store.v8f64.p0", ir.VoidType(), value, pointer, _ALIGNMENT, mask)

    def _variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    def _times(self, a: Any, b: Any) -> Any:
        return self.builder.fmul(a, b, flags=_FAST)

    def _times_plus(self, a: Any, b: Any, c: Any) -> Any:
        return self.builder.fadd(self._times(a, b), c, flags=_FAST)

    def _accumulate(self, total: Any, a: Any, b: Any) -> None:
        self.builder.store(self._times_plus(a, b, self.builder.load(total)), total)
