"""Turns 4-bit codes into 16-bit weights, two at a time: one in each half of a word."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Masked out of its word, a code is a tiny bfloat16. Its scale makes up for most of that, without
# leaving the type's range, and the sums are multiplied by the rest. Scales must be below 2^20.
_GAIN = gl.constexpr(2.0**26)
_BOTH = gl.constexpr(0x00010001)  # copies a number into both halves
_SIGNS = gl.constexpr(-0x7FFF8000)
_E2M1_BITS = gl.constexpr(_SIGNS.value + 0x01C001C0)


@gluon.jit
def _on_pairs(INSTRUCTION: gl.constexpr, a, b, c):
    operands = [gl.to_tensor(a), gl.to_tensor(b), gl.to_tensor(c)]
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,r,r,r", operands, gl.int32, True, 1)


@gluon.jit
def _fma(a, b, c, half: gl.constexpr):
    """Return a * b + c for each half. Ampere has no other arithmetic on bfloat16."""
    if half == gl.float16:
        return _on_pairs("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    else:
        return _on_pairs("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)


@gluon.constexpr_function
def _power(exponent, half):
    """Return a pair of 2^exponent."""
    return ((exponent + 15) << 10 if half == gl.float16 else (exponent + 127) << 7) * 0x00010001


@gluon.jit
def _pair_of(x, half: gl.constexpr):
    ROUND: gl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $1, $1;" if half == gl.float16 else "cvt.rn.bf16x2.f32 $0, $1, $1;"
    )
    return gl.inline_asm_elementwise(ROUND, "=r,f", [x.to(gl.float32)], gl.int32, True, 1)


@gluon.jit
def _e2m1_pairs(words, J: gl.constexpr, scales):
    """A code's sign and three bits, put in place in a bfloat16, are 2^-126 of its value."""
    if J == 3:
        words = (words & (0b11011 * _BOTH)) * (1 << 12 | 1 << 7 | 1 << 2)
    elif J > 0:
        words = _on_pairs("shf.r.wrap.b32 $0, $1, $2, $3;", words, words, 3 * J)
    if scales.dtype == gl.uint8:  # E8M0
        scales = (scales.to(gl.int32) + 100) * (_BOTH << 7)
    else:  # E5M3, with a bias of 23
        scales = (scales.to(gl.uint8).to(gl.int32) + (127 + 100 - 23) * 8) * (_BOTH << 4)
    return _fma(words & _E2M1_BITS, scales, _SIGNS, gl.bfloat16)


@gluon.jit
def _int4_pairs(words, J: gl.constexpr, scales, zeros, half: gl.constexpr, P: gl.constexpr):
    """A code in a half's last byte is a subnormal: so many times 2^-133, or 2^-24 in float16."""
    SHIFT: gl.constexpr = J % 2 * 4
    codes = (words >> J // 2 * 8) & ((15 << SHIFT) * _BOTH)
    UP: gl.constexpr = 15 if half == gl.float16 else 107
    if half == gl.bfloat16 and P.symmetric:  # then the zero point's product is exact
        scales = _pair_of(scales, half)
        middle = _fma(scales, _power(3 - 26, half) + _SIGNS, _SIGNS, half)
        return _fma(codes, _fma(scales, _power(UP - SHIFT, half), _SIGNS, half), middle, half)
    else:
        zeros = _fma(
            gl.to_tensor(zeros).to(gl.int32) * _BOTH, _power(UP, half) + _SIGNS, _SIGNS, half
        )
        scales = _pair_of(scales.to(gl.float32) * 512 if half == gl.float16 else scales, half)
        return _fma(_fma(codes, _power(UP - SHIFT, half), zeros, half), scales, _SIGNS, half)


@gluon.jit
def _decode_pair(words, J: gl.constexpr, scales, zeros, dtype: gl.constexpr, P: gl.constexpr):
    """Return the weights of each word's J-th pair of codes, on a new last axis."""
    half: gl.constexpr = gl.bfloat16 if P.e2m1 else dtype
    if P.e2m1:
        pairs = _e2m1_pairs(words, J, scales)
    else:
        pairs = _int4_pairs(words, J, scales, zeros, half, P)
    weights = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(half, bitcast=True)
    if half != dtype:
        weights = (weights.to(gl.float32) * _GAIN).to(dtype)
    return weights


@gluon.jit
def decode(words, scales, zeros, dtype: gl.constexpr, P: gl.constexpr):
    """Return [blocks, 32] weights, from words whose last axis has the four of a block.

    `scales` and `zeros` have an entry for a block's first 16 columns, and one for its last.
    """
    a = _decode_pair(words, 0, scales[0], zeros[0], dtype, P)
    b = _decode_pair(words, 1, scales[0], zeros[0], dtype, P)
    c = _decode_pair(words, 2, scales[1], zeros[1], dtype, P)
    d = _decode_pair(words, 3, scales[1], zeros[1], dtype, P)
    BLOCKS: gl.constexpr = words.numel // 4
    weights = gl.join(gl.join(a, b), gl.join(c, d)).reshape(BLOCKS, 8, 2, 2)
    return weights.permute(0, 3, 2, 1).reshape(BLOCKS, 32)


@gluon.jit
def true_size(sums, dtype: gl.constexpr):
    """Make up for the factor that `decode` leaves out."""
    return sums * _GAIN if dtype == gl.bfloat16 else sums
