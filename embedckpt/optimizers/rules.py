"""Each optimizer's equations, element by element. w is `parameters`, g the gradient and lr `learning_rate`.

A rule reads `old`, fills `new`, and may overwrite `g`; all have one shape and type. It is given only the touched
rows, each once, with the gradients of a repeated id already summed. So updates are lazy, as in TensorFlow's sparse
kernels: in a row that is not touched nothing decays and no momentum acts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from embedckpt.common.dtypes import Array
from embedckpt.layout.optimizers import PARAMETERS
from embedckpt.optimizers.ftrl import ftrl
from embedckpt.optimizers.settings import Settings

Slots: TypeAlias = Mapping[str, Array]


def sgd(settings: Settings, old: Slots, g: Array, new: Slots) -> None:
    """w' = w - lr*g, as ResourceApplyGradientDescent."""
    g *= settings["learning_rate"]
    np.subtract(old[PARAMETERS], g, out=new[PARAMETERS])


def adagrad(settings: Settings, old: Slots, g: Array, new: Slots) -> None:
    """a' = a + g*g and w' = w - lr*g/sqrt(a'), as ResourceSparseApplyAdagrad. Unlike in Keras, there is no epsilon."""
    np.add(old["accumulators"], g * g, out=new["accumulators"])
    g /= np.sqrt(new["accumulators"])
    sgd(settings, old, g, new)


def momentum(settings: Settings, old: Slots, g: Array, new: Slots) -> None:
    """m' = momentum*m + g and w' = w - lr*m', or with use_nesterov w' = w - lr*(g + momentum*m').

    This is ResourceSparseApplyMomentum. Keras keeps -lr*m instead of m.
    """
    momenta = np.add(settings["momentum"] * old["momenta"], g, out=new["momenta"])
    direction = g + settings["momentum"] * momenta if settings["use_nesterov"] else momenta
    np.subtract(old[PARAMETERS], settings["learning_rate"] * direction, out=new[PARAMETERS])


def rmsprop(settings: Settings, old: Slots, g: Array, new: Slots) -> None:
    """As ResourceSparseApplyRMSProp, with epsilon inside the root:

    ms' = rho*ms + (1 - rho)*g*g        mom' = momentum*mom + lr*g/sqrt(ms' + epsilon)        w' = w - mom'
    """
    _descend(settings, old, g, new, _average(settings, old["ms"], g * g, out=new["ms"]))


def centered_rmsprop(settings: Settings, old: Slots, g: Array, new: Slots) -> None:
    """As ResourceSparseApplyCenteredRMSProp: `rmsprop` with mg' = rho*mg + (1 - rho)*g, and

    mom' = momentum*mom + lr*g/sqrt(ms' - mg'*mg' + epsilon)
    """
    ms = _average(settings, old["ms"], g * g, out=new["ms"])
    mg = _average(settings, old["mg"], g, out=new["mg"])
    _descend(settings, old, g, new, ms - mg * mg)


def _average(settings: Settings, average: Array, value: Array, out: Array) -> Array:
    rho = out.dtype.type(settings["rho"])  # TensorFlow rounds rho before it subtracts, which shows near 1
    np.add(rho * average, (1 - rho) * value, out=out)
    return out


def _descend(settings: Settings, old: Slots, g: Array, new: Slots, variance: Array) -> None:
    g *= settings["learning_rate"]
    g /= np.sqrt(variance + settings["epsilon"])
    np.add(settings["momentum"] * old["mom"], g, out=new["mom"])
    np.subtract(old[PARAMETERS], new["mom"], out=new[PARAMETERS])


def frequency_estimator(settings: Settings, old: Slots, g: Array, new: Slots) -> None:
    """w estimates the number of steps between a row's hits. For a row that is hit at global step s:

        gap = s - last_hit_step        c = min(gap, max_delta)        last_hit_step' = s
        w' = c if gap >= outlier_threshold*w, else (1 - tau)*w + tau*c

    This follows TensorFlow's description of FrequencyEstimatorParameters; it has no CPU kernel. Gradients play no
    part, and a repeated id is one hit. As on a TPU, a float32 holds s exactly only up to 2^24.
    """
    step, w, tau = new["last_hit_step"], old[PARAMETERS], settings["tau"]
    step[...] = settings.global_step
    gap = step - old["last_hit_step"]
    if (gap < 0).any():
        raise settings.refusal(
            "the global step is before the last hit of a row",
            expected=f"at least {np.nanmax(old['last_hit_step']):,.0f}",
            found=f"{settings.global_step:,}",
            remedy="apply batches in the order of their steps",
        )
    capped = np.minimum(gap, settings["max_delta"])
    new[PARAMETERS][...] = np.where(gap >= settings["outlier_threshold"] * w, capped, (1 - tau) * w + tau * capped)


RULES: Mapping[str, Callable[[Settings, Slots, Array, Slots], None]] = {
    "sgd": sgd,
    "adagrad": adagrad,
    "ftrl": ftrl,
    "momentum": momentum,
    "rmsprop": rmsprop,
    "centered_rmsprop": centered_rmsprop,
    "frequency_estimator": frequency_estimator,
}
