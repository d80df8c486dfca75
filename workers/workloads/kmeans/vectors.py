"""The innermost loops, as operations on whole vectors that Numba's loop vectoriser cannot find.

They are written in LLVM's portable vector types, which it splits into whatever registers the processor has.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from workers.workloads.instructions import FLOATS, INT, INTS, LANES, Code, emitted, intrinsic

DOUBLE_LANES = 8
CACHE_LINE = 64
# A tile keeps a vector of sums for each of its rows in registers. Without AVX-512, only six of them fit.
MOST_TILE_ROWS = 8
TILE_ROWS = MOST_TILE_ROWS if binding.get_host_cpu_features().get("avx512f") else 6

_LONG = ir.IntType(64)
_DOUBLES = ir.VectorType(ir.DoubleType(), DOUBLE_LANES)


def _write_tile(code: Code, cells: Any, which: Any, start: Any, panels: Any, scores: Any, *coarse: Any) -> None:
    width, last = code.size(cells, 1), code.sub(which.nitems, _LONG(1))
    places = (code.llvm("smin.i64", _LONG, code.add(start, _LONG(r)), last) for r in range(TILE_ROWS))
    numbers = [code.load(code.at(which, place)) for place in places]
    rows = [code.at(cells, number) for number in numbers]
    add = code.multiply_add_pairs if coarse else code.multiply_add
    with code.loop(code.size(panels, 0)) as panel:

        def line(number: Any) -> Any:
            return code.get(code.vector(FLOATS, code.at(panels, panel.index), number))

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
                results[r] = code.multiply_add(code.fmul(code.sitofp(results[r], FLOATS), steps), row_step, offsets)
        for r, result in enumerate(results):
            code.put(result, code.vector(FLOATS, code.at(scores, _LONG(r)), panel.index))


@intrinsic
def score_tile(_: Any, cells: Any, which: Any, start: Any, panels: Any, scores: Any) -> Any:
    """For the rows that `which` names from `start` on: `scores[r, c] = offset[c] + row · direction[c]`.

    `panels[p]` holds LANES centroids side by side: a line for each cell of their directions, then one of offsets.
    Past the end of `which`, its last row is scored again.
    """
    return types.void(cells, which, types.int64, panels, scores), emitted(_write_tile)


@intrinsic
def score_coarse_tile(
    _: Any, cells: Any, which: Any, start: Any, panels: Any, scores: Any, steps: Any, bias: Any
) -> Any:
    """Likewise where a cell holds two int16, and a panel ends in a line of steps:

    `scores[r, c] = offset[c] + (bias + row · direction[c]) * step[c] * steps[row]`.
    """
    return types.void(cells, which, types.int64, panels, scores, steps, types.int32), emitted(_write_tile)


@intrinsic
def two_least(_: Any, scores: Any) -> Any:
    """The place of the least score, that score, and the least of the others. The scores fill whole vectors."""

    def write(code: Code, scores: Any) -> list[Any]:
        best, second = (code.variable(FLOATS([float("inf")] * LANES)) for _ in range(2))
        panel_of_best = code.variable(INTS(None))
        with code.loop(code.udiv(scores.nitems, _LONG(LANES))) as panel:
            new, old = code.get(code.vector(FLOATS, scores.data, panel.index)), code.load(best)
            better, number = code.fcmp_ordered("<", new, old), code.splat(code.trunc(panel.index, INT))
            code.store(code.lesser(code.select(better, old, new), code.load(second)), second)
            code.store(code.select(better, number, code.load(panel_of_best)), panel_of_best)
            code.store(code.lesser(new, old), best)
        bests = code.load(best)
        lowest = code.least(bests)
        holders = code.bitcast(code.fcmp_ordered("==", bests, code.splat(lowest)), ir.IntType(LANES))
        lane = code.cttz(code.zext(holders, INT), cgutils.true_bit)
        place = code.add(code.mul(code.extract_element(code.load(panel_of_best), lane), INT(LANES)), lane)
        is_winner = code.icmp_signed("==", INTS(list(range(LANES))), code.splat(lane))
        return [place, lowest, code.least(code.select(is_winner, code.load(second), bests))]

    return types.Tuple((types.uint32, types.float32, types.float32))(scores), emitted(write)


@intrinsic
def add_capped(_: Any, scores: Any, shift: Any, cap: Any, weight: Any, totals: Any) -> Any:
    """For one vector: `totals += weight * minimum(scores + shift, cap)`."""

    def write(code: Code, scores: Any, shift: Any, cap: Any, weight: Any, totals: Any) -> None:
        given, sums = (code.vector(FLOATS, array.data, _LONG(0)) for array in (scores, totals))
        capped = code.lesser(code.fadd(code.get(given), code.splat(shift)), code.splat(cap))
        code.put(code.multiply_add(capped, code.splat(weight), code.get(sums)), sums)

    return types.void(scores, *[types.float32] * 3, totals), emitted(write)


@intrinsic
def move_limbs(_: Any, row: Any, grids: Any, source: Any, target: Any) -> Any:
    """Cut `row` into a limb for each grid, take those from `source` and add them to `target`.

    Both have the shape (vectors that the row fills, grids, DOUBLE_LANES).
    """

    def write(code: Code, row: Any, grids: Any, source: Any, target: Any) -> None:
        lanes = ir.VectorType(_LONG, DOUBLE_LANES)(list(range(DOUBLE_LANES)))
        with code.loop(code.size(target, 0)) as part:
            left = code.sub(row.nitems, code.mul(part.index, _LONG(DOUBLE_LANES)))
            inside = code.icmp_signed("<", lanes, code.splat(left, DOUBLE_LANES))
            start, name = code.vector(_DOUBLES, row.data, part.index), f"masked.load.v{DOUBLE_LANES}f64.p0"
            rest = code.variable(code.llvm(name, _DOUBLES, start, INT(8), inside, _DOUBLES(None)))
            with code.loop(grids.nitems) as number:
                grid = code.splat(code.load(code.at(grids, number.index)), DOUBLE_LANES)
                limb = code.fsub(code.fadd(code.load(rest), grid), grid)
                code.store(code.fsub(code.load(rest), limb), rest)
                for sums, change in ((source, code.fsub), (target, code.fadd)):
                    place = code.vector(_DOUBLES, code.at(sums, part.index), number.index)
                    code.put(change(code.get(place), limb), place)

    return types.void(row, grids, source, target), emitted(write)


@intrinsic
def prefetch(_: Any, row: Any) -> Any:
    """Start to bring a row into the cache, or as much of a long one as the processor needs to foresee the rest."""

    def write(code: Code, row: Any) -> None:
        size = code.llvm("smin.i64", _LONG, code.mul(row.nitems, row.itemsize), _LONG(128 * CACHE_LINE))
        with code.loop(code.add(code.udiv(size, _LONG(CACHE_LINE)), _LONG(1))) as line:
            place = code.gep(code.bitcast(row.data, cgutils.voidptr_t), [code.mul(line.index, _LONG(CACHE_LINE))])
            code.prefetch(place)

    return types.void(row), emitted(write)
