"""Finding a classifier's last layer: the linear layer whose output, perhaps scaled, is what it predicts."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from domainbed_sharp.errors import UserError
from domainbed_sharp.state.isolation import forked_generators, preserved_buffers, uncompiled


class NoHead(UserError):
    """The predictions are not the output of one linear layer."""

    def __init__(self, cause: str | None = None) -> None:
        self.unexplained = cause is None
        cause = (
            cause
            or "its predictions are not the output of an nn.Linear, a 1 × 1 convolution or a product with a matrix"
        )
        super().__init__(f"The model has no linear head: {cause}. Last-layer sharpness needs one.")


class HeadPass(NamedTuple):
    head: Any  # an nn.Linear, a 1 × 1 convolution, or a matrix that the features are multiplied by
    features: Tensor  # n × m
    logits: Tensor  # n × C
    scale: float = 1.0  # by which the model multiplies the head's output, as with a temperature

    @property
    def weight(self) -> Tensor:
        weight = self.head.weight.flatten(1)
        return weight if self.scale == 1 else self.scale * weight

    @property
    def bias(self) -> Tensor | None:
        return None if self.head.bias is None else self.scale * self.head.bias


class HeadTap:
    """Calls a model's predict function, and catches what went into and came out of its head.

    The first call watches every linear layer; later calls watch only the head that it found.
    """

    def __init__(self, model: nn.Module) -> None:
        self._watched = [module for module in model.modules() if _is_linear(module)]
        self._scale: float | None = None
        self._model, self._first, self._matrix = model, True, False
        self._weight: Tensor | None = None  # of a matrix, which must be the same for every batch

    def __call__(self, predict: Callable[[], Any]) -> tuple[Any, HeadPass | NoHead]:
        if self._matrix:
            return self._by_matrix(predict)
        prediction, found = self._by_layer(predict)
        if (
            isinstance(found, NoHead)
            and found.unexplained
            and self._first
            and next(self._model.parameters(), None) is not None
        ):
            # Once more, since watching every product would change the kernels of a model that needs none of that.
            with forked_generators(), preserved_buffers(self._model):
                second, again = self._by_matrix(predict)
            if isinstance(again, HeadPass) and torch.allclose(logits_of(second), logits_of(prediction), 1e-3, 1e-4):
                self._matrix, found = True, again
        self._first = False
        return prediction, found

    def _by_matrix(self, predict: Callable[[], Any]) -> tuple[Any, HeadPass | NoHead]:
        """Find the head of a model that ends in `features @ text.T`."""
        with uncompiled(), _LastProduct() as last:
            prediction = predict()
        if last.found is None or not isinstance(scores := logits_of(prediction), Tensor):
            return prediction, NoHead()
        features, head, logits = last.found
        scale = 1.0 if _predicts(logits, scores) else _scale(logits, scores)
        weight = self._weight = head.weight if self._weight is None else self._weight
        if not scale or weight.shape != head.weight.shape or not torch.allclose(weight, head.weight, 1e-4, 1e-6):
            return prediction, NoHead()
        return prediction, HeadPass(head, features, scale * logits, scale)

    def _by_layer(self, predict: Callable[[], Any]) -> tuple[Any, HeadPass | NoHead]:
        calls: list[nn.Module] = []
        passes: dict[nn.Module, tuple[Tensor, Tensor, int]] = {}

        def catch(module: Any, args: tuple, kwargs: dict, output: Tensor) -> None:
            calls.append(module)
            if isinstance(module, nn.Conv2d) or (output.ndim >= 2 and output.numel() == len(output) * output.shape[-1]):
                features = args[0] if args else next(iter(kwargs.values()))
                # A later in-place change of the logits shows in their version, which inference tensors lack.
                passes[module] = (
                    (features, output.clone(), -1) if output.is_inference() else (features, output, output._version)
                )

        handles = [module.register_forward_hook(catch, with_kwargs=True) for module in self._watched]
        try:
            with uncompiled():
                prediction = predict()
        finally:
            for handle in handles:
                handle.remove()
        scores = logits_of(prediction)
        for head, (features, logits, version) in reversed(passes.items()):
            if version >= 0 and version != logits._version:
                continue
            if isinstance(head, nn.Conv2d):
                if not isinstance(scores, Tensor) or logits.ndim != 4 or scores.numel() != logits.shape[:2].numel():
                    continue
                features, logits = features.mean((2, 3)), logits.mean((2, 3))  # pooling commutes with it
            logits = logits if scores is logits and logits.ndim == 2 else logits.flatten(1)
            if scale := 1.0 if scores is logits or _predicts(logits, scores) else _scale(logits, scores):
                found = HeadPass(head, features.flatten(1), logits if scale == 1 else scale * logits, scale)
                break
        else:
            return prediction, NoHead()
        if calls.count(head) > 1:
            return prediction, NoHead("its last layer is applied more than once")
        if self._scale is not None and not math.isclose(scale, self._scale, rel_tol=1e-3):
            return prediction, NoHead("it scales its last layer's output differently for each batch")
        if self._scale is None and not _is_affine(found):
            return prediction, NoHead("its last layer does more than multiply and add")
        self._watched, self._scale = [head], scale
        return prediction, found


class _Matrix(NamedTuple):
    weight: Tensor  # C × m
    bias: Tensor | None = None


class _LastProduct(TorchFunctionMode):
    found: tuple[Tensor, _Matrix, Tensor] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name in ("matmul", "__matmul__", "mm", "linear") and len(args) > 1 and args[0].ndim == args[1].ndim == 2:
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            self.found = args[0], _Matrix(args[1], bias) if name == "linear" else _Matrix(args[1].T), result.clone()
        return result


def _is_linear(module: nn.Module) -> bool:
    pointwise = isinstance(module, nn.Conv2d) and (module.kernel_size, module.stride, module.groups) == (
        (1, 1),
        (1, 1),
        1,
    )
    return isinstance(module, nn.Linear) or (pointwise and module.padding in ((0, 0), "same", "valid"))


@torch.no_grad()
def _scale(logits: Tensor, scores: Any) -> float | None:
    """The positive c for which the scores are c times the logits, if there is one."""
    if not isinstance(scores, Tensor) or scores.numel() != logits.numel() or not scores.is_floating_point():
        return None
    z, s = logits.double().flatten(), scores.double().flatten().to(logits.device)
    c = (z @ s / (z @ z)).item()
    rounding = 8 * max(torch.finfo(logits.dtype).eps, torch.finfo(scores.dtype).eps)
    return c if c > 0 and len(z) > 1 and (c * z - s).norm() <= rounding * s.norm() else None


def logits_of(prediction: Any) -> Any:
    """The scores in a model's output, which may be a tuple or carry them as `logits`."""
    if isinstance(prediction, Tensor):
        return prediction
    if isinstance(prediction, Mapping):
        return prediction.get("logits")
    if isinstance(prediction, (tuple, list)) and prediction:
        return prediction[0]
    return getattr(prediction, "logits", prediction)


def as_logits(scores: Tensor) -> Tensor:
    """`scores`, or their logarithms if they are probabilities, as an ensemble's often are."""
    half = scores.dtype in (torch.float16, torch.bfloat16)
    scores = scores.flatten(1).float() if half else scores.flatten(1)
    if scores.shape[1] > 1 and ((scores >= 0).all() & ((scores.sum(1) - 1).abs() < (0.02 if half else 1e-4)).all()):
        return scores.clamp_min(1e-30).log()
    return scores


@torch.no_grad()
def _predicts(logits: Tensor, scores: Any) -> bool:
    if not isinstance(scores, Tensor) or scores.numel() != logits.numel() or not scores.is_floating_point():
        return False
    scores = scores.reshape(logits.shape).to(logits)
    if torch.equal(logits, scores) or torch.allclose(logits, scores, rtol=0, atol=0, equal_nan=True):
        return True
    # A closing softmax or sigmoid changes how the probabilities are written, not what they are.
    forms = [logits.sigmoid()] if logits.shape[1] == 1 else [logits.log_softmax(1), logits.softmax(1)]
    return any(torch.allclose(form, scores, rtol=1e-6, atol=1e-7) for form in forms)


@torch.no_grad()
def _is_affine(found: HeadPass) -> bool:
    if type(found.head).forward in (nn.Linear.forward, nn.Conv2d.forward):
        return True
    expected = F.linear(found.features.to(found.weight), found.weight, found.bias)
    return torch.allclose(expected.to(found.logits), found.logits, rtol=1e-3, atol=1e-5, equal_nan=True)
