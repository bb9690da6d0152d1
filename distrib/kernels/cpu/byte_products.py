"""Products of 8-bit vectors in 16-bit sums, as vector instructions that numba's loops do not compile to.

The sums wrap around, so one is right whenever its final value fits. That takes one multiplying instruction for 32
products with AVX2, and for 64 with AVX-512, and needs no VNNI. Memory is passed by address.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distrib.kernels.cpu.matrices import repeated
from distrib.kernels.cpu.processor import HAS_AVX2, HAS_AVX512

_BYTE, _SHORT, _INT, _LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_LANES, _INSTRUCTION = (
    (32, "llvm.x86.avx512.pmaddubs.w.512") if HAS_AVX512 else (16, "llvm.x86.avx2.pmadd.ub.sw" if HAS_AVX2 else None)
)
# The most users, and the items, of one call of `multiply`, whose sums stay in registers.
USERS, ITEMS = 4, 2 * _LANES
# An item's level is stored unsigned, plus OFFSET. With a user's this small, no pair of products saturates.
OFFSET, MOST_ITEM_LEVEL, MOST_USER_LEVEL = 128, 127, 64


@intrinsic
def multiply(_: Any, items: Any, users: Any, starts: Any, pairs: Any, products: Any, stride: Any) -> Any:
    """Adds each user's start to its inner product with each item.

    items     uint8 [pairs, ITEMS, 2]
    users     a tuple of addresses of int8 [pairs, 4]: each pair of levels twice, so that a load broadcasts it
    products  int16 [users, ITEMS], in rows `stride` bytes apart
    """
    count = len(users)

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        items, users, starts, pairs, products, stride = arguments
        levels, sums = ir.VectorType(_BYTE, 2 * _LANES), ir.VectorType(_SHORT, _LANES)
        firsts = [repeated(builder, builder.extract_value(starts, user), _LANES) for user in range(count)]
        before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        pair, totals = builder.phi(_LONG), [builder.phi(sums) for _ in range(2 * count)]
        of_items, added = builder.add(items, builder.mul(pair, _LONG(2 * ITEMS))), []
        halves = [builder.load(_at(builder, of_items, _LONG(half * ITEMS), levels), align=1) for half in (0, 1)]
        for user in range(count):
            address = _at(builder, builder.extract_value(users, user), builder.mul(pair, _LONG(4)), _INT)
            of_user = builder.bitcast(repeated(builder, builder.load(address, align=1), _LANES // 2), levels)
            for half, total in zip(halves, totals[2 * user :], strict=False):
                added.append(builder.add(total, _pair_products(builder, half, of_user)))
                total.add_incoming(firsts[user], before)
                total.add_incoming(added[-1], loop)
        following = builder.add(pair, _LONG(1))
        pair.add_incoming(_LONG(0), before)
        pair.add_incoming(following, loop)
        builder.cbranch(builder.icmp_signed("<", following, pairs), loop, after)
        builder.position_at_end(after)
        for place, total in enumerate(added):
            offset = builder.add(builder.mul(stride, _LONG(place // 2)), _LONG(place % 2 * ITEMS))
            builder.store(total, _at(builder, products, offset, sums), align=1)

    tuples = types.UniTuple(types.int64, count), types.UniTuple(types.int16, count)
    return types.void(types.int64, *tuples, types.int64, types.int64, types.int64), generate


@intrinsic
def at_least(_: Any, products: Any, floor: Any) -> Any:
    """A bit for each of 64 int16 products."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        values = builder.load(_at(builder, arguments[0], _LONG(0), ir.VectorType(_SHORT, 64)), align=1)
        return builder.bitcast(builder.icmp_signed(">=", values, repeated(builder, arguments[1], 64)), _LONG)

    return types.int64(types.int64, types.int16), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.cttz(arguments[0], ir.IntType(1)(1))


def _pair_products(builder: Any, unsigned: Any, signed: Any) -> Any:
    sums = ir.VectorType(_SHORT, _LANES)
    if _INSTRUCTION:
        kind = ir.FunctionType(sums, [unsigned.type, signed.type])
        return builder.call(builder.module.declare_intrinsic(_INSTRUCTION, fnty=kind), [unsigned, signed])

    def products(first: int) -> Any:
        places = ir.Constant(ir.VectorType(_INT, _LANES), list(range(first, 2 * _LANES, 2)))
        left, right = (builder.shuffle_vector(side, side, places) for side in (unsigned, signed))
        return builder.mul(builder.zext(left, sums), builder.sext(right, sums))

    return builder.add(products(0), products(1))


def _at(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer())
