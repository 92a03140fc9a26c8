"""The optimisers. Their state has MindSpore's names, so that checkpoints resume on either side."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire.array_api.promotion import cast, wide
from opwire.mindspore import release
from opwire.mindspore.dtype import float32
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.optimizer import Optimizer
from opwire.mindspore.parameters import Parameter, ParameterTuple
from opwire.mindspore.tensors import Tensor, unwrapped
from opwire.optim.steps import fused_adam, store
from opwire.prims.dtypes import float64

__all__ = [
    "FTRL", "LARS", "SGD", "AdaMax", "Adadelta", "Adagrad", "Adam", "AdamWeightDecay", "Lamb",
    "LazyAdam", "Momentum", "RMSProp",
]  # fmt: skip

Values = Sequence[xp.Tensor]
Write = Callable[[Values, Values], None]


class _Step(NamedTuple):
    rate: xp.Tensor
    # None if the parameter is spared.
    decay: xp.Tensor | None


def _scalar(value: float, name: str) -> Parameter:
    return Parameter(Tensor(value, float32), name)


class Stepping(Optimizer):
    """A subclass names its state with `_keep`, and gives the new values of one parameter."""

    # Whether `_updated` applies the weight decay itself. If not, it is added to the gradients.
    _decouples_decay = False
    _state: tuple[ParameterTuple, ...] = ()

    def _keep(self, prefix: str, init: Any = "zeros") -> ParameterTuple:
        clones = self.parameters.clone(prefix, init)
        self._state += (clones,)
        return clones

    def _get_lr_counts(self) -> bool:
        return release.is_old()

    def _rate_factor(self, write: Write) -> xp.Tensor | None:
        """Called once for each step, to correct the bias of moving averages."""
        return None

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        """From the parameter, its gradient and its state: the new parameter and the new state."""
        raise NotImplementedError

    def construct(self, gradients: Any) -> bool:
        return self.step_unless(None, gradients)

    def step_unless(self, overflow: Tensor | None, gradients: Any) -> bool:
        """Take a step, or none if `overflow` is true. The server decides, so nothing is read."""
        parameters, skip = self.parameters, unwrapped(overflow)
        if [x.shape for x in gradients] != [x.shape for x in parameters]:
            raise ValueError(
                f"{self.cls_name} got {len(gradients)} gradients; expected one for each of its "
                f"{len(parameters)} parameters, of the same shape"
            )

        def write(targets: Values, values: Values) -> None:
            store(targets, values, skip)

        gradients = gradients if self._decouples_decay else self.decay_weight(gradients)
        gradients = self.scale_grad(self.gradients_centralization(gradients))
        overridden = type(self).get_lr is not Optimizer.get_lr
        rates = self._each(self.get_lr() if overridden else self._now(self.learning_rate))
        decays = self._each(self.get_weight_decay())
        count = self.global_step.to_opwire()
        write([count], [count + 1])
        if (factor := self._rate_factor(write)) is not None:
            corrected = {id(rate): rate for rate in rates}
            corrected = {key: unwrapped(rate) * factor for key, rate in corrected.items()}
            rates = [corrected[id(rate)] for rate in rates]
        for n, parameter in enumerate(parameters):
            x, *state = (x.to_opwire() for x in (parameter, *(kind[n] for kind in self._state)))
            decay = (
                decays[n].to_opwire() if self.exec_weight_decay and self.decay_flags[n] else None
            )
            operands = map(wide, (x, gradients[n].to_opwire(), *state))
            write([x, *state], self._updated(_Step(unwrapped(rates[n]), decay), *operands))
        return True


class Momentum(Stepping):
    def __init__(
        self,
        params: Any,
        learning_rate: Any,
        momentum: float,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.momentum, self.use_nesterov = _scalar(momentum, "momentum"), use_nesterov
        self.params, self.moments = self.parameters, self._keep("moments")

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        momentum = self.momentum.to_opwire()
        speed = momentum * state[0] + grad
        return x - step.rate * (grad + momentum * speed if self.use_nesterov else speed), speed


class SGD(Stepping):
    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: Any = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("SGD: nesterov needs a positive momentum and no dampening")
        self.momentum = _scalar(momentum, "momentum")
        self.dampening, self.nesterov = dampening, nesterov
        self.accum, self.stat = self._keep("accum"), self._keep("stat", "ones")
        self._has_momentum = momentum > 0
        if not self._has_momentum:  # checkpoints still have the state, which never changes
            self._state = ()
        difference = "SGD's weight_decay reaches beta and gamma in 1.8, and spares them in 2"
        if weight_decay and not all(self.decay_flags) and not self.is_group:
            everywhere = (True,) * self.param_length
            self.decay_flags = release.choose(difference, everywhere, self.decay_flags)

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        if not self._has_momentum:
            return (x - step.rate * grad,)
        momentum, (speed, is_first) = self.momentum.to_opwire(), state
        speed = xp.where(is_first > 0, grad, momentum * speed + (1 - self.dampening) * grad)
        direction = grad + momentum * speed if self.nesterov else speed
        return x - step.rate * direction, speed, xp.zeros_like(is_first)


class _WithMoments(Stepping):
    def _set_betas(self, beta1: float, beta2: float, eps: float) -> None:
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and eps > 0):
            raise ValueError(
                f"{self.cls_name}: beta1, beta2 and eps are {beta1}, {beta2} and {eps}; expected "
                "betas from 0 to below 1, and a positive eps"
            )
        self._numbers = beta1, beta2, eps
        self.beta1, self.beta2, self.eps = (Tensor(x, float32) for x in self._numbers)


class Adam(_WithMoments):
    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
        use_amsgrad: bool = False,
        *,
        use_lazy: bool = False,  # only for sparse gradients, and those here are dense
        use_offload: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self._set_betas(beta1, beta2, eps)
        self.use_nesterov, self.use_amsgrad = use_nesterov, use_amsgrad
        self.beta1_power, self.beta2_power = _scalar(1, "beta1_power"), _scalar(1, "beta2_power")
        self.moment1, self.moment2 = self._keep("moment1"), self._keep("moment2")
        if use_amsgrad:
            self.vhat = self._keep("vhat")

    def _rate_factor(self, write: Write) -> Any:
        powers = unwrapped([self.beta1_power, self.beta2_power])
        first, second = powers[0] * self._numbers[0], powers[1] * self._numbers[1]
        write(powers, [first, second])
        return xp.sqrt(1 - second) / (1 - first)

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        numbers = *self._numbers, cast(step.rate, float64), 1, 0, 0
        new, mean, square = fused_adam([x, *state[:2], grad], numbers, self.use_nesterov)
        if not self.use_amsgrad:
            return new, mean, square
        peak = xp.maximum(state[2], square)
        return x - step.rate * mean / (xp.sqrt(peak) + self._numbers[2]), mean, square, peak


class LazyAdam(Adam):
    pass


class AdamWeightDecay(_WithMoments):
    """Unlike PyTorch's AdamW, it does not correct the moments' bias."""

    _decouples_decay, _prefix = True, "adam"

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self._set_betas(beta1, beta2, eps)
        self.moments1, self.moments2 = (self._keep(f"{self._prefix}_{x}") for x in "mv")

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        rate = cast(step.rate, float64)
        shrink = 0 if step.decay is None else rate * step.decay
        return fused_adam([x, *state, grad], (*self._numbers, rate, 1, 0, shrink))


def _norm(x: xp.Tensor) -> xp.Tensor:
    return xp.sqrt(xp.square(x).sum())


class Lamb(AdamWeightDecay):
    _prefix = "lamb"

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        (beta1, beta2, eps), count = self._numbers, cast(self.global_step.to_opwire()[0], x.dtype)
        mean = beta1 * state[0] + (1 - beta1) * grad
        square = beta2 * state[1] + (1 - beta2) * grad * grad
        change = mean / (1 - beta1**count) / (xp.sqrt(square / (1 - beta2**count)) + eps)
        change = change if step.decay is None else change + step.decay * x
        size, length = _norm(x), _norm(change)
        trust = xp.where((size > 0) & (length > 0), xp.minimum(size / length, 10), 1)
        return x - step.rate * trust * change, mean, square


class AdaMax(_WithMoments):
    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: Any = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self._set_betas(beta1, beta2, eps)
        self.beta1_power = Parameter(Tensor([1.0]), "beta1_power")
        self.moment1, self.moment2 = self._keep("moment1"), self._keep("moment2")

    def _rate_factor(self, write: Write) -> xp.Tensor:
        power = self.beta1_power.to_opwire()
        write([power], [new := power * self._numbers[0]])
        return 1 / (1 - new[0])

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        beta1, beta2, eps = self._numbers
        mean, peak = beta1 * state[0] + (1 - beta1) * grad, xp.maximum(beta2 * state[1], abs(grad))
        return x - step.rate * mean / (peak + eps), mean, peak


class RMSProp(Stepping):
    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        loss_scale: float = 1.0,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.decay, self.momentum, self.epsilon, self.centered = decay, momentum, epsilon, centered
        if centered:
            self.mg = self._keep("mean_grad")
        self.ms, self.moment = self._keep("mean_square", "ones"), self._keep("moment")

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        *means, square, speed = state
        means = [self.decay * mean + (1 - self.decay) * grad for mean in means]
        square = self.decay * square + (1 - self.decay) * grad * grad
        variance = square - means[0] * means[0] if means else square
        speed = self.momentum * speed + step.rate * grad * xp.rsqrt(variance + self.epsilon)
        return x - speed, *means, square, speed


class Adagrad(Stepping):
    def __init__(
        self,
        params: Any,
        accum: float = 0.1,
        learning_rate: Any = 1e-3,
        update_slots: bool = True,
        loss_scale: float = 1.0,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.accum, self.update_slots = self._keep("accum", accum), update_slots

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        total = state[0] + grad * grad * self.update_slots
        return x - step.rate * xp.where(total > 0, grad * xp.rsqrt(total), 0), total


class Adadelta(Stepping):
    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1.0,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        loss_scale: float = 1.0,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.rho, self.epsilon = rho, epsilon
        self.accum, self.accum_update = self._keep("accum"), self._keep("accum_update")

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        square = self.rho * state[0] + (1 - self.rho) * grad * grad
        change = xp.sqrt((state[1] + self.epsilon) / (square + self.epsilon)) * grad
        return x - step.rate * change, square, self.rho * state[1] + (1 - self.rho) * change**2


class FTRL(Stepping):
    def __init__(
        self,
        params: Any,
        initial_accum: float = 0.1,
        learning_rate: Any = 1e-3,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.lr_power, self.l1, self.l2 = lr_power, l1, l2
        self.moments, self.linear = self._keep("moments", initial_accum), self._keep("linear")
        if not self.is_group:
            self.decay_flags = (True,) * self.param_length

    def _updated(self, step: _Step, x: Any, grad: Any, *state: Any) -> Values:
        total = state[0] + grad * grad
        before, after = (y**-self.lr_power / step.rate for y in (state[0], total))
        linear = state[1] + grad - (after - before) * x
        shrunk = (xp.sign(linear) * self.l1 - linear) / (after + 2 * self.l2)
        return xp.where(abs(linear) > self.l1, shrunk, 0), total, linear


class LARS(Cell):
    """Scales each gradient by its parameter's norm over its own, then calls `optimizer`."""

    _updates_weights = True

    def __init__(
        self,
        optimizer: Optimizer,
        epsilon: float = 1e-5,
        coefficient: float = 1e-3,
        use_clip: bool = False,
        lars_filter: Any = lambda x: "LayerNorm" not in x.name and "bias" not in x.name,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.opt, self.parameters = optimizer, optimizer.parameters
        self.global_step = optimizer.global_step
        self.epsilon, self.coefficient, self.use_clip = epsilon, coefficient, use_clip
        self.lars_flag = tuple(map(lars_filter, self.parameters))
        # It takes over the decay and the loss scale.
        self.decay_flags, self.loss_scale = optimizer.decay_flags, optimizer.loss_scale
        optimizer.exec_weight_decay = optimizer.need_scale = False

    def construct(self, gradients: Any) -> Any:
        inner, changed = self.opt, []
        rates, decays = inner._now(inner.learning_rate), inner.get_weight_decay()
        columns = self.parameters, gradients, inner._each(rates), inner._each(decays)
        for n, (x, grad, rate, decay) in enumerate(zip(*unwrapped(columns), strict=True)):
            new = grad / self.loss_scale
            if self.lars_flag[n]:
                size, length = _norm(x), _norm(new)
                penalty = decay * (self.decay_flags[n] / self.loss_scale)
                trust = self.coefficient * size / (length + penalty * size + self.epsilon)
                trust = xp.where((size > 0) & (length > 0), trust, 1)
                new = (new + penalty * x) * (
                    xp.minimum(trust / rate, 1) if self.use_clip else trust
                )
            changed.append(Tensor.from_opwire(new))
        return inner(tuple(changed))
