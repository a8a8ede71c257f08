"""Functions of one number that the C library lacks, or has only in a form that does not vectorise."""

import math

import numpy as np

from offrl.pointers import compiled, float_from_bits

f32 = np.float32
TANH_SATURATES = 10  # beyond this, tanh is 1 in float32
EXPONENT_BIAS = 127  # of float32
MANTISSA_BITS = 23
LEAST_EXPONENT = -87  # below this `decay` gives 0, which keeps clear of slow denormal numbers
LARGEST_ANGLE = 1e6  # that `sine` reduces accurately
SERIES_HOLDS = 10  # from where the asymptotic series of digamma and trigamma are exact in float32


@compiled(fastmath={"contract"}, inline="always")
def tanh(x: np.float32) -> np.float32:
    """Compute tanh as expm1(2x) / (expm1(2x) + 2), in arithmetic that vectorises, which the C library's does not."""
    if x > f32(TANH_SATURATES):
        clamped = f32(TANH_SATURATES)
    elif x < f32(-TANH_SATURATES):
        clamped = f32(-TANH_SATURATES)
    else:
        clamped = x
    y = f32(2) * clamped

    # exp(y) = 2**n * exp(r), with r small enough for a short series to give expm1(r).
    n = np.floor(y * f32(1 / math.log(2)) + f32(0.5))
    r = y - n * f32(math.log(2))
    series = f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))
    series = r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series)))
    exponent = np.int32(n if n == n else f32(0))  # NaN has no integer, and spreads through the series
    power = float_from_bits(np.int32((exponent + np.int32(EXPONENT_BIAS)) << np.int32(MANTISSA_BITS)))

    expm1 = power * series + (power - f32(1))
    return expm1 / (expm1 + f32(2))


@compiled(fastmath={"contract"}, forceinline=True)
def decay(x: np.float32) -> np.float32:
    """Compute exp(x) for an x that is not positive, as 2**n * exp(r) with a small r."""
    clamped = x if x > f32(LEAST_EXPONENT) else f32(LEAST_EXPONENT)
    n = np.floor(clamped * f32(1 / math.log(2)) + f32(0.5))
    r = clamped - n * f32(355 / 512) - n * f32(math.log(2) - 355 / 512)  # the first product is exact
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    power = float_from_bits(np.int32((np.int32(n) + np.int32(EXPONENT_BIAS)) << np.int32(MANTISSA_BITS)))
    result = f32(0) if x < f32(LEAST_EXPONENT) else power * series
    return result if x == x else x


@compiled(fastmath={"contract"}, forceinline=True)
def sigmoid(x: np.float32) -> np.float32:
    small = decay(-abs(x))
    return (small if x < f32(0) else f32(1)) / (f32(1) + small)


@compiled(fastmath={"contract"}, forceinline=True)
def softplus(x: np.float32) -> np.float32:
    """Compute max(x, 0) + log(1 + u), where u is exp(-|x|). That logarithm is 2 * atanh(u / (2 + u))."""
    small = decay(-abs(x))
    r = small / (f32(2) + small)
    s = r * r
    series = f32(1 / 7) + s * (f32(1 / 9) + s * (f32(1 / 11) + s * f32(1 / 13)))
    series = f32(1) + s * (f32(1 / 3) + s * (f32(1 / 5) + s * series))
    return (x if x > f32(0) else f32(0)) + f32(2) * r * series


@compiled(fastmath={"contract"}, forceinline=True)
def normal(x: np.float32) -> tuple[np.float32, np.float32]:
    """Return the standard normal's distribution function and density (Abramowitz and Stegun, 26.2.17)."""
    density = f32(1 / math.sqrt(2 * math.pi)) * decay(f32(-0.5) * x * x)
    t = f32(1) / (f32(1) + f32(0.2316419) * abs(x))
    series = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
    tail = density * t * (f32(0.319381530) + t * (f32(-0.356563782) + t * series))
    return (tail if x < f32(0) else f32(1) - tail), density


@compiled(fastmath={"contract"}, forceinline=True)
def sine(x: float) -> float:
    """Compute sin(x) by its series, after taking away a whole number of half turns."""
    half_turns = np.rint(x * (1 / math.pi))
    r = x - half_turns * math.pi
    s = r * r
    series = 1 / 362880 + s * (-1 / 39916800 + s * (1 / 6227020800))
    series = r + r * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * series)))
    return series if 2 * np.floor(0.5 * half_turns) == half_turns else -series


@compiled()
def erfinv(y: float) -> float:
    """Invert erf by Newton's method, from Winitzki's approximation."""
    if abs(y) == 1:
        return y * math.inf
    log = math.log1p(-y * y)
    middle = 2 / (math.pi * 0.147) + log / 2
    x = math.copysign(math.sqrt(abs(math.sqrt(middle * middle - log / 0.147) - middle)), y)
    for _ in range(3):
        x -= (math.erf(x) - y) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return x


@compiled()
def digamma(x: float) -> float:
    """Compute the slope of lgamma: reflect a negative x, step up by the recurrence, and sum the asymptotic series."""
    if x == 0:
        return -1 / x
    total = 0.0
    if x < 0:
        total = math.nan if x == np.floor(x) else -math.pi / math.tan(math.pi * x)
        x = 1 - x
    while x < SERIES_HOLDS:
        total -= 1 / x
        x += 1
    s = 1 / (x * x)
    return total + math.log(x) - 0.5 / x - s * (1 / 12 - s * (1 / 120 - s / 252))


@compiled()
def trigamma(x: float) -> float:
    """Compute the slope of digamma, in the same three stages."""
    reflection = 0.0
    sign = 1.0
    if x < 0:
        root = math.pi / math.sin(math.pi * x)
        reflection = root * root
        sign = -1.0
        x = 1 - x
    total = 0.0
    while x < SERIES_HOLDS:
        total += 1 / (x * x)
        x += 1
    s = 1 / (x * x)
    return reflection + sign * (total + s / 2 + (1 + s * (1 / 6 - s * (1 / 30 - s / 42))) / x)
