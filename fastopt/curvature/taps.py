"""Hooks that show a layer's input and its output's gradient to a listener, in the loss's backward pass.

Outside a training pass they do nothing, and a copy of the model does not have them.
"""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastopt.compat import autograd, ddp, modules
from fastopt.compat.dynamo import is_exporting, never_compiled
from fastopt.core import cuda
from fastopt.curvature import layers


class TappedLayer(Protocol):
    name: str
    module: Any
    kind: Any


class Site:
    """One call of a layer in a forward pass. It lives as long as that pass's graph."""

    def __init__(self, listener: "Listener", layer: Any, param: Tensor) -> None:
        """`param` is one of the layer's that is trainable."""
        self.listener, self.layer, self.param = weakref.ref(listener), layer, param


class Listener:
    """A subclass says which calls it wants in `site_for`, and is given their signals in `record`."""

    def __init__(self) -> None:
        self.active = True  # whether forward passes are tapped
        self.ddp_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that the model has run inside
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._handles: list[Any] = []
        self.close = weakref.finalize(self, _remove, self._handles)

    def is_tapping(self, layer: Any) -> bool:
        return self.active

    def site_for(self, layer: Any, x: Tensor, output: Any) -> Site | None:
        raise NotImplementedError

    def record(self, site: Any, x: Tensor, g: Tensor, accumulates: bool) -> None:
        """Take in a call's signals. A pass either `accumulates` into `.grad`, or is an `autograd.grad`."""
        raise NotImplementedError

    def reset(self) -> None:
        """Drop all that has been recorded."""
        raise NotImplementedError

    def forget_gradients(self) -> None:
        """The optimizer has cleared the gradients."""
        raise NotImplementedError

    def note_derivative(self, site: Any) -> None:
        """The loss depends on a derivative that was taken through this call."""

    def note_model(self, inputs: Any, output: Any) -> None:
        """The model has been called as a whole."""
        self.note_ddp()

    def hear(self, site: Site, saved: Any, g: Tensor) -> Tensor:
        """Returns the gradient to pass on. `saved.saved_tensors` has the input, which may have to be recomputed."""
        if autograd.is_batched(g):  # a Jacobian's pass, which is not the loss's
            if torch.is_grad_enabled():
                self.note_derivative(site)  # it may enter the loss, and cannot be followed there
            return g
        fate = autograd.fate_of_gradient(site.param)
        if fate != "accumulated" and torch.is_grad_enabled():  # `autograd.grad(..., create_graph=True)`
            return _Derivative.apply(g, self.anchor, site)
        if fate != "not needed":
            self.record(site, saved.saved_tensors[0], g.detach(), fate == "accumulated")
        return g

    def attach(self, tapped: Iterable[TappedLayer], model: nn.Module | None = None) -> None:
        """Put hooks on the layers and the model, in place of any earlier ones."""
        _remove(self._handles)
        hooks: list[tuple[Any, _Hook]] = [(layer.module, _Hook(self, layer)) for layer in tapped]
        if model is not None and not isinstance(model, torch.jit.ScriptModule):
            hooks.append((model, _Hook(self, None)))
        for module, hook in hooks:
            remove = modules.add_hidden_hook(module, hook, prepend=hook.layer is not None, with_kwargs=True)
            self._handles.append((remove, weakref.ref(module)))
            modules.show_hooks_to_the_compiler(module, _Hook)

    def note_ddp(self) -> None:
        if (wrapper := ddp.running()) is not None:
            self.ddp_wrappers.add(wrapper)

    @never_compiled
    def tap(
        self, layer: TappedLayer | None, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any
    ) -> Any:
        if autograd.is_transforming() or isinstance(output, torch.fx.Proxy):
            return None  # torch.func and forward-mode passes are the user's own analysis
        if layer is None:
            return self.note_model((args, kwargs), output)
        if module is not layer.module:
            raise RuntimeError("A replica of the model was called, as under nn.DataParallel. Use torchrun instead.")
        x: Any = args[0] if args else next(iter(kwargs.values()), None)
        if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
            return None
        self.note_ddp()
        site = self.site_for(layer, x, output)
        if site is None or not (torch.is_grad_enabled() and output.requires_grad):
            return None
        weight = layer.module.weight
        safe = layers.is_stock(module) and weight.requires_grad and x.dtype == output.dtype == weight.dtype
        x = x.detach() if safe and layer.kind.saves_input(module, x) else x.detach().clone()
        return _Tap.apply(output, x, self.anchor, site)


class _Hook(modules.HiddenHook):
    """A forward hook that keeps no optimizer alive."""

    def __init__(self, listener: Listener, layer: TappedLayer | None) -> None:
        self.listener, self.layer = weakref.ref(listener), layer

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        listener = self.listener()
        if listener is not None and not torch.compiler.is_compiling() and torch.is_grad_enabled():
            _refuse_capture(module)  # on every step, since a graph also serves those that measure
        if listener is None or not listener.is_tapping(self.layer) or torch.jit.is_tracing() or is_exporting():
            return None
        if not torch.is_grad_enabled() and (torch.compiler.is_compiling() or not autograd.is_inside_a_function()):
            return None
        return listener.tap(self.layer, module, args, kwargs, output)


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and shows its gradient to the listener.

    Unlike a module's or a tensor's backward hook, it survives an in-place activation, and autograd frees
    or recomputes the input that it saves. Differentiating for `anchor` runs every tap and no weight's gradient.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, anchor: Tensor, site: Site) -> Tensor:
        ctx.site = site
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple:  # type: ignore[override]
        listener = ctx.site.listener()
        if listener is not None:
            _refuse_capture(ctx.site.layer.module)
            if grad is not None:
                grad = listener.hear(ctx.site, ctx, grad)
        return grad, None, None, None


class _Derivative(torch.autograd.Function):
    """Passes on the gradient of a pass that takes a derivative, and tells if the loss's pass comes back this way."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, anchor: Tensor, site: Site) -> Tensor:
        ctx.site = site
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        listener = ctx.site.listener()
        if listener is not None and autograd.fate_of_gradient(ctx.site.param) == "accumulated":
            listener.note_derivative(ctx.site)
        return grad, None, None


def _refuse_capture(module: nn.Module) -> None:
    if cuda.is_in_a_capture() and any(param.requires_grad for param in module.parameters()):
        raise RuntimeError(
            "KFAC and SecondOrderOptimizer measure curvature in hooks on the model's layers, which a replay would not "
            "run. Keep the forward and backward passes of training outside the CUDA graph, or use fastopt.AdamW."
        )


def _remove(handles: list[Any]) -> None:
    while handles:
        remove, module = handles.pop()
        remove()
        if module() is not None:
            modules.show_hooks_to_the_compiler(module(), _Hook)
