"""Ops that work element by element."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from crosspath.paths.xla.table import Array, OpContext, rule

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp exp2 floor fmax fmin "
    "fmod hypot log log10 log1p log2 maximum minimum reciprocal remainder sin sinh sqrt tan "
    "tanh trunc bitwise_and bitwise_or bitwise_xor bitwise_not"
)
_LOGICAL = ("and", "not", "or", "xor")
# JAX derives this slope from the result, which loses it for negative inputs.
_expm1 = jax.custom_jvp(jnp.expm1)
_expm1.defjvps(lambda tangent, _result, x: tangent * jnp.exp(x))
_ARITHMETIC: dict[str, Any] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    "bitwise_left_shift": jnp.left_shift,
    "bitwise_right_shift": jnp.right_shift,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "digamma": lambda x: jnp.where(x == 0, -1 / x, lax.digamma(x)),
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "expm1": _expm1,
    "lgamma": lax.lgamma,
    "mul": jnp.multiply,
    "neg": jnp.negative,
    "relu": jax.nn.relu,
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "sign": lambda x: x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x)),
    "silu": jax.nn.silu,
}
for _name, _function in _ARITHMETIC.items():
    rule(_name, casting="compute")(_function)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(_name, casting="common")(getattr(operator, _name))
for _name in ("isinf", "isnan", "signbit", *(f"logical_{op}" for op in _LOGICAL)):
    rule(_name)(getattr(jnp, _name))


@rule("abs")
def absolute(x: Array) -> Array:
    # At zero JAX's slope is one, and torch's is zero.
    return jnp.where(x == 0, 0, jnp.abs(x))


@rule("add", casting="compute")
def add(x: Array, y: Any, alpha: Any = 1) -> Array:
    return jnp.add(x, y if alpha == 1 else y * alpha)


@rule("sub", casting="compute")
def sub(x: Array, y: Any, alpha: Any = 1) -> Array:
    return jnp.subtract(x, y if alpha == 1 else y * alpha)


@rule("div", casting="compute")
def div(x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return jnp.true_divide(x, y)
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    x, y = jnp.broadcast_arrays(x, jnp.asarray(y, jnp.result_type(x)))
    return lax.div(x, y) if jnp.issubdtype(x.dtype, jnp.integer) else jnp.trunc(x / y)


@rule("pow", casting="compute")
def power(x: Any, exponent: Any) -> Array:
    is_count = isinstance(exponent, int) and exponent >= 0
    if not jnp.issubdtype(jnp.result_type(x, exponent), jnp.inexact) and not is_count:
        return _integer_power(jnp.asarray(x, jnp.int64), jnp.asarray(exponent, jnp.int64))
    is_whole = isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= 8
    return jnp.power(x, int(exponent) if is_whole else exponent)


def _integer_power(x: Array, exponent: Array) -> Array:
    """By squaring. JAX's own reads only six bits of the exponent, and ignores its sign."""
    x, exponent = jnp.broadcast_arrays(x, exponent)

    def step(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, square = state
        return jnp.where((exponent >> bit) & 1, result * square, result), square * square

    result, _ = lax.fori_loop(0, 63, step, (jnp.ones_like(x), x))
    return jnp.where((exponent < 0) & (jnp.abs(x) != 1), 0, result)


@rule("clamp", casting="compute")
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    return jnp.clip(x, min, max)


@rule("hardtanh", casting="compute")
def hardtanh(x: Array, low: float = -1, high: float = 1) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@rule("leaky_relu", casting="compute")
def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * slope)


@rule("elu", casting="compute")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    # An overflow in the branch that is not taken would still make the gradient NaN.
    negative = jnp.where(x > 0, 0, x)
    return scale * jnp.where(x > 0, x, alpha * _expm1(negative * input_scale))


@rule("gelu", casting="compute")
def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


@rule("where.self", takes_op=True)
def where(op: OpContext, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, x.astype(op.dtype), y.astype(op.dtype))


@rule("polar")
def polar(size: Array, angle: Array) -> Array:
    return lax.complex(size * jnp.cos(angle), size * jnp.sin(angle))


rule("complex")(lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)))
rule("_conj", "_conj_physical")(jnp.conj)


@rule("_to_copy", "clone", "alias", "lift_fresh_copy")
def same_values(x: Array, **_: Any) -> Array:
    """The lowering casts every result to the dtype that torch gives it."""
    return x


rule("detach")(lax.stop_gradient)


@rule("copy")
def copy(destination: Array, source: Array, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(source, destination.shape)


@rule("_assert_tensor_metadata")
def checked_at_export(*_: Any, **__: Any) -> None:
    return None


@rule("_assert_async", takes_op=True)
def unchecked(op: OpContext, *_: Any) -> None:
    op.remark("the model's assertions on tensor values are not checked")
