"""Pieces of the CPU kernels, written so that they vectorise; libm's exp and a float maximum do not."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distrib.kernels.cpu.jit import inline_kernel


@intrinsic
def float_from_bits(context: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda _, builder, __, args: builder.bitcast(args[0], ir.FloatType())


@intrinsic
def maximum(context: Any, left: Any, right: Any) -> Any:
    """Of two float32. It passes over a NaN."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        larger = builder.module.declare_intrinsic("llvm.maxnum", [ir.FloatType()], kind)
        return builder.call(larger, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def eight_places(context: Any, ids: Any, first: Any, mask: Any, most: Any) -> Any:
    """Of int32 ids from `first` on, each one's bits of the mask; or `most` where it is negative or larger.

    In many virtual machines a load waits to learn where earlier stores go. With eight places known, it seldom waits.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, kind = context.make_array(signature.args[0])(context, builder, arguments[0]).data, ir.IntType(32)
        mask, most = (builder.trunc(each, kind) for each in arguments[2:])
        at = builder.gep(data, [arguments[1]])
        places = [builder.and_(builder.load(builder.gep(at, [kind(place)])), mask) for place in range(8)]
        places = [builder.select(builder.icmp_unsigned("<", each, most), each, most) for each in places]
        return context.make_tuple(builder, signature.return_type, places)

    return types.UniTuple(types.uint32, 8)(ids, types.uint64, types.int64, types.int64), generate


@inline_kernel
def exp_nonpositive(x: np.float32) -> np.float32:
    """To float32 rounding; 0 below −60, before results turn subnormal and slow."""
    vanishes = x < np.float32(-60)
    x = np.float32(-60) if vanishes else x
    twos = np.floor(x * np.float32(1.4426950408889634) + np.float32(0.5))
    r = x - twos * np.float32(0.6931471805599453)
    series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * (np.float32(1 / 120) + r * np.float32(1 / 720)))
    series = np.float32(1) + r * (np.float32(1) + r * (np.float32(0.5) + r * series))
    power: Any = float_from_bits(np.int32((np.int32(twos) + 127) << 23))  # type: ignore[call-arg]
    return np.float32(0) if vanishes else series * power
