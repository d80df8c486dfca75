"""The innermost loops, as operations on whole vectors that Numba's loop vectoriser cannot find.

They are written in LLVM's portable vector types, which it splits into whatever registers the processor has.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

LANES = 16
DOUBLE_LANES = 8
CACHE_LINE = 64
# A tile keeps a vector of sums for each of its rows in registers. Without AVX-512, only six of them fit.
MOST_TILE_ROWS = 8
TILE_ROWS = MOST_TILE_ROWS if binding.get_host_cpu_features().get("avx512f") else 6

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), DOUBLE_LANES)

# Numba passes the first argument itself.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class _Code:
    """LLVM's builder of instructions, with a few more."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def loop(self, count: Any) -> Any:
        return cgutils.for_range(self._builder, count)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self._builder, value)

    def size(self, array: Any, axis: int) -> Any:
        return self.extract_value(array.shape, axis)

    def at(self, array: Any, index: Any) -> Any:
        """Where `array[index]` starts."""
        step = self.mul(index, self.extract_value(array.strides, 0))
        return self.bitcast(self.gep(self.bitcast(array.data, cgutils.voidptr_t), [step]), array.data.type)

    def vector(self, kind: Any, start: Any, number: Any) -> Any:
        return self.gep(self.bitcast(start, kind.as_pointer()), [number])

    def get(self, pointer: Any) -> Any:
        return self.load(pointer, align=4)

    def put(self, value: Any, pointer: Any) -> None:
        self.store(value, pointer, align=4)

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        empty = ir.VectorType(value.type, lanes)(ir.Undefined)
        return self.shuffle_vector(self.insert_element(empty, value, _INT(0)), empty, ir.VectorType(_INT, lanes)(None))

    def llvm(self, name: str, result: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), arguments, fastmath=flags)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        return self.llvm(f"fmuladd.v{LANES}f32", _FLOATS, a, b, total)

    def multiply_add_pairs(self, a: Any, b: Any, total: Any) -> Any:
        """Each lane of `a` and `b` holds two int16. x86 has one instruction for this, which LLVM recognises."""
        halves, wholes = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        products = self.mul(*(self.sext(self.bitcast(factor, halves), wholes) for factor in (a, b)))
        picks = (_INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
        return self.add(total, self.add(*(self.shuffle_vector(products, products, pick) for pick in picks)))

    def lesser(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered("<", a, b), a, b)

    def least(self, vector: Any) -> Any:
        return self.llvm(f"vector.reduce.fmin.v{LANES}f32", _FLOATS.element, vector, flags=("nnan", "nsz"))


def _emitted(write: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's code generator for `write(code, *arguments)`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        opened = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        results = write(_Code(builder), *opened)
        return results and context.make_tuple(builder, signature.return_type, results)

    return generate


def _write_tile(code: _Code, cells: Any, which: Any, start: Any, panels: Any, scores: Any, *coarse: Any) -> None:
    width, last = code.size(cells, 1), code.sub(which.nitems, _LONG(1))
    places = (code.llvm("smin.i64", _LONG, code.add(start, _LONG(r)), last) for r in range(TILE_ROWS))
    numbers = [code.load(code.at(which, place)) for place in places]
    rows = [code.at(cells, number) for number in numbers]
    add = code.multiply_add_pairs if coarse else code.multiply_add
    with code.loop(code.size(panels, 0)) as panel:

        def line(number: Any) -> Any:
            return code.get(code.vector(_FLOATS, code.at(panels, panel.index), number))

        totals = [code.variable(code.splat(coarse[1]) if coarse else line(width)) for _ in rows]
        with code.loop(width) as column:
            directions = line(column.index)
            for row, total in zip(rows, totals, strict=True):
                code.store(
                    add(code.splat(code.load(code.gep(row, [column.index]))), directions, code.load(total)), total
                )
        results = [code.load(total) for total in totals]
        if coarse:
            offsets, steps = line(width), line(code.add(width, _LONG(1)))
            for r, number in enumerate(numbers):
                row_step = code.splat(code.load(code.at(coarse[0], number)))
                results[r] = code.multiply_add(code.fmul(code.sitofp(results[r], _FLOATS), steps), row_step, offsets)
        for r, result in enumerate(results):
            code.put(result, code.vector(_FLOATS, code.at(scores, _LONG(r)), panel.index))


@intrinsic
def score_tile(_: Any, cells: Any, which: Any, start: Any, panels: Any, scores: Any) -> Any:
    """For the rows that `which` names from `start` on: `scores[r, c] = offset[c] + row · direction[c]`.

    `panels[p]` holds LANES centroids side by side: a line for each cell of their directions, then one of offsets.
    Past the end of `which`, its last row is scored again.
    """
    return types.void(cells, which, types.int64, panels, scores), _emitted(_write_tile)


@intrinsic
def score_coarse_tile(
    _: Any, cells: Any, which: Any, start: Any, panels: Any, scores: Any, steps: Any, bias: Any
) -> Any:
    """Likewise where a cell holds two int16, and a panel ends in a line of steps:

    `scores[r, c] = offset[c] + (bias + row · direction[c]) * step[c] * steps[row]`.
    """
    return types.void(cells, which, types.int64, panels, scores, steps, types.int32), _emitted(_write_tile)


@intrinsic
def two_least(_: Any, scores: Any) -> Any:
    """The place of the least score, that score, and the least of the others. The scores fill whole vectors."""

    def write(code: _Code, scores: Any) -> list[Any]:
        best, second = (code.variable(_FLOATS([float("inf")] * LANES)) for _ in range(2))
        panel_of_best = code.variable(_INTS(None))
        with code.loop(code.udiv(scores.nitems, _LONG(LANES))) as panel:
            new, old = code.get(code.vector(_FLOATS, scores.data, panel.index)), code.load(best)
            better, number = code.fcmp_ordered("<", new, old), code.splat(code.trunc(panel.index, _INT))
            code.store(code.lesser(code.select(better, old, new), code.load(second)), second)
            code.store(code.select(better, number, code.load(panel_of_best)), panel_of_best)
            code.store(code.lesser(new, old), best)
        bests = code.load(best)
        lowest = code.least(bests)
        holders = code.bitcast(code.fcmp_ordered("==", bests, code.splat(lowest)), ir.IntType(LANES))
        lane = code.cttz(code.zext(holders, _INT), cgutils.true_bit)
        place = code.add(code.mul(code.extract_element(code.load(panel_of_best), lane), _INT(LANES)), lane)
        is_winner = code.icmp_signed("==", _INTS(list(range(LANES))), code.splat(lane))
        return [place, lowest, code.least(code.select(is_winner, code.load(second), bests))]

    return types.Tuple((types.uint32, types.float32, types.float32))(scores), _emitted(write)


@intrinsic
def add_capped(_: Any, scores: Any, shift: Any, cap: Any, weight: Any, totals: Any) -> Any:
    """For one vector: `totals += weight * minimum(scores + shift, cap)`."""

    def write(code: _Code, scores: Any, shift: Any, cap: Any, weight: Any, totals: Any) -> None:
        given, sums = (code.vector(_FLOATS, array.data, _LONG(0)) for array in (scores, totals))
        capped = code.lesser(code.fadd(code.get(given), code.splat(shift)), code.splat(cap))
        code.put(code.multiply_add(capped, code.splat(weight), code.get(sums)), sums)

    return types.void(scores, *[types.float32] * 3, totals), _emitted(write)


@intrinsic
def move_limbs(_: Any, row: Any, grids: Any, source: Any, target: Any) -> Any:
    """Cut `row` into a limb for each grid, take those from `source` and add them to `target`.

    Both have the shape (vectors that the row fills, grids, DOUBLE_LANES).
    """

    def write(code: _Code, row: Any, grids: Any, source: Any, target: Any) -> None:
        lanes = ir.VectorType(_LONG, DOUBLE_LANES)(list(range(DOUBLE_LANES)))
        with code.loop(code.size(target, 0)) as part:
            left = code.sub(row.nitems, code.mul(part.index, _LONG(DOUBLE_LANES)))
            inside = code.icmp_signed("<", lanes, code.splat(left, DOUBLE_LANES))
            start, name = code.vector(_DOUBLES, row.data, part.index), f"masked.load.v{DOUBLE_LANES}f64.p0"
            rest = code.variable(code.llvm(name, _DOUBLES, start, _INT(8), inside, _DOUBLES(None)))
            with code.loop(grids.nitems) as number:
                grid = code.splat(code.load(code.at(grids, number.index)), DOUBLE_LANES)
                limb = code.fsub(code.fadd(code.load(rest), grid), grid)
                code.store(code.fsub(code.load(rest), limb), rest)
                for sums, change in ((source, code.fsub), (target, code.fadd)):
                    place = code.vector(_DOUBLES, code.at(sums, part.index), number.index)
                    code.put(change(code.get(place), limb), place)

    return types.void(row, grids, source, target), _emitted(write)


@intrinsic
def prefetch(_: Any, row: Any) -> Any:
    """Start to bring a row into the cache, or as much of a long one as the processor needs to foresee the rest."""

    def write(code: _Code, row: Any) -> None:
        size = code.llvm("smin.i64", _LONG, code.mul(row.nitems, row.itemsize), _LONG(128 * CACHE_LINE))
        with code.loop(code.add(code.udiv(size, _LONG(CACHE_LINE)), _LONG(1))) as line:
            place = code.gep(code.bitcast(row.data, cgutils.voidptr_t), [code.mul(line.index, _LONG(CACHE_LINE))])
            code.llvm("prefetch.p0", ir.VoidType(), place, _INT(0), _INT(3), _INT(1))  # to read, and keep, data

    return types.void(row), _emitted(write)
