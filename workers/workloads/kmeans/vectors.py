"""The two innermost loops of a search, as operations on whole vectors, which Numba's loop vectoriser cannot find.

They are written in LLVM's portable vector types, and split into whatever registers the processor has.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
# A tile keeps a vector of sums for each of its rows in registers. Without AVX-512, only six of them fit.
MOST_TILE_ROWS = 8
TILE_ROWS = MOST_TILE_ROWS if binding.get_host_cpu_features().get("avx512f") else 6

_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


def _splat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, ir.IntType(32)(0)), empty, _INTEGERS(None))


def _vector_at(builder: Any, floats: Any, number: Any) -> Any:
    return builder.gep(builder.bitcast(floats, _FLOATS.as_pointer()), [number])


def _call(builder: Any, name: str, result: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, fastmath=flags)


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


@intrinsic
def score_tile(_: Any, rows: Any, which: Any, start: Any, panels: Any, scores: Any) -> Any:
    """For the rows that `which` names from `start` on: `scores[r, c] = offset[c] + row · direction[c]`.

    `panels[p]` holds LANES centroids side by side: a line for each column of their directions, then their offsets.
    Past the end of `which`, its last row is scored again.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, which, start, panels, scores = _arrays(context, builder, signature, arguments)
        whole = start.type
        width, count = builder.extract_value(rows.shape, 1), builder.extract_value(panels.shape, 0)
        last = builder.sub(which.nitems, whole(1))
        tile = []
        for r in range(TILE_ROWS):
            place = _call(builder, "llvm.smin.i64", whole, builder.add(start, whole(r)), last)
            row = builder.gep(rows.data, [builder.mul(builder.load(builder.gep(which.data, [place])), width)])
            tile.append((row, cgutils.alloca_once(builder, _FLOATS)))
        with cgutils.for_range(builder, count) as panel:
            lines = _vector_at(builder, panels.data, builder.mul(panel.index, builder.add(width, whole(1))))
            for _, total in tile:
                builder.store(builder.load(builder.gep(lines, [width]), align=4), total)
            with cgutils.for_range(builder, width) as column:
                line = builder.load(builder.gep(lines, [column.index]), align=4)
                for row, total in tile:
                    value = _splat(builder, builder.load(builder.gep(row, [column.index])))
                    added = _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, value, line, builder.load(total))
                    builder.store(added, total)
            for r, (_, total) in enumerate(tile):
                place = builder.add(builder.mul(count, whole(r)), panel.index)
                builder.store(builder.load(total), _vector_at(builder, scores.data, place), align=4)

    return types.void(rows, which, types.int64, panels, scores), generate


@intrinsic
def two_least(_: Any, scores: Any) -> Any:
    """The place of the least score, that score, and the least of the others. The scores fill whole vectors."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (scores,) = _arrays(context, builder, signature, arguments)
        small, lanes = _INTEGERS.element, _INTEGERS(list(range(LANES)))

        def lesser(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", a, b), a, b)

        def least(vector: Any) -> Any:
            return _call(
                builder, f"llvm.vector.reduce.fmin.v{LANES}f32", _FLOATS.element, vector, flags=("nnan", "nsz")
            )

        best, second = (cgutils.alloca_once_value(builder, _FLOATS([float("inf")] * LANES)) for _ in range(2))
        panel_of_best = cgutils.alloca_once_value(builder, _INTEGERS(None))
        with cgutils.for_range(builder, builder.udiv(scores.nitems, scores.nitems.type(LANES))) as panel:
            new, old = builder.load(_vector_at(builder, scores.data, panel.index), align=4), builder.load(best)
            better, number = builder.fcmp_ordered("<", new, old), _splat(builder, builder.trunc(panel.index, small))
            builder.store(lesser(builder.select(better, old, new), builder.load(second)), second)
            builder.store(builder.select(better, number, builder.load(panel_of_best)), panel_of_best)
            builder.store(lesser(new, old), best)
        bests = builder.load(best)
        lowest = least(bests)
        holders = builder.bitcast(builder.fcmp_ordered("==", bests, _splat(builder, lowest)), ir.IntType(LANES))
        lane = builder.cttz(builder.zext(holders, small), cgutils.true_bit)
        place = builder.add(builder.mul(builder.extract_element(builder.load(panel_of_best), lane), small(LANES)), lane)
        others = builder.select(builder.icmp_signed("==", lanes, _splat(builder, lane)), builder.load(second), bests)
        return context.make_tuple(builder, signature.return_type, [place, lowest, least(others)])

    return types.Tuple((types.uint32, types.float32, types.float32))(scores), generate
