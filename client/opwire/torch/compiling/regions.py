"""Gives checkpoints and custom autograd functions in Dynamo's graphs their eager meaning.

Dynamo writes both as operators that AOTAutograd is meant to trace. Run as they are, a checkpoint
draws new random numbers when it recomputes, and a function hides what it saves from autograd.
"""

from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils.checkpoint import checkpoint

from opwire.array_api import recording
from opwire.torch.compiling.operands import UnrecordableError, is_on_device, is_weight
from opwire.torch.frames import never_compiled

NO_SECOND_DERIVATIVE = "compiled code has no second derivative; run this part uncompiled"


def make_eager(module: Any) -> None:
    """Replace those operators, in the graph and in all that it calls."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                if isinstance(node.target, torch._ops.HigherOrderOperator):
                    name = node.target.name()  # type: ignore[no-untyped-call]
                    node.target = _EAGER.get(name, node.target)
            part.recompile()
            # Or else its first call would print the traceback of a recording that fails.
            _LazyGraphModule.force_recompile(part)


def checkpointed(body: Any, *args: Any, use_reentrant: bool | None = None, **options: Any) -> Any:
    # Dynamo passes the weights too. `checkpoint` would refuse to recompute after a write to one,
    # such as a batch norm's statistics, so it gets aliases, from which it still learns the device.
    weights = {place: x for place, x in enumerate(args) if is_weight(x)}

    @never_compiled
    def run(*given: Any) -> Any:
        return body.forward(*[weights.get(place, x) for place, x in enumerate(given)])

    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    if use_reentrant is not False:  # that form recomputes to the end
        options["early_stop"] = False
    aliases = [x.data if place in weights else x for place, x in enumerate(args)]
    return checkpoint(run, *aliases, use_reentrant=False, **options)


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, options: dict[str, Any], *args: Any) -> Any:
        # The second part is what the backward graph takes after the gradients.
        results, needed = forward.forward(*args)
        ctx.graph, ctx.places = backward, options["saved_for_backward_idx"]
        ctx.others = [None if n in ctx.places else x for n, x in enumerate(needed)]
        saved, outputs = [needed[place] for place in ctx.places], _listed(results)
        # A replay can exchange only the device's tensors, and only those that autograd holds.
        if recording.thread.recorder is not None and (
            any(map(torch.is_tensor, ctx.others)) or not all(map(is_on_device, saved))
        ):
            raise UnrecordableError("a custom function keeps a tensor on ctx, or on the CPU")
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*[outputs[place] for place in options.get("dirty_idx", ())])
        ctx.mark_non_differentiable(*[outputs[n] for n in options["non_differentiable_idx"]])
        return results

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Any) -> Any:
        # Dynamo traced this graph with gradients off, and so left out the code's own `no_grad`.
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        saved = dict(zip(ctx.places, ctx.saved_tensors, strict=True))
        needed = [saved.get(place, x) for place, x in enumerate(ctx.others)]
        return None, None, None, *_listed(ctx.graph.forward(*grads, *needed))


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, tuple | list) else [values]


def applied(forward: Any, backward: Any, *args: Any, **options: Any) -> Any:
    return _Custom.apply(forward, backward, options, *args)  # type: ignore[no-untyped-call]


def outside_transforms(usual: Any) -> Any:
    """End a graph at a custom function under `torch.func`, where Dynamo drops its `backward`."""
    dynamo: Any = torch._dynamo

    def call_apply(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if torch._C._are_functorch_transforms_active() and any(
            x.is_tensor() and is_on_device(x.as_proxy().node.meta["example_value"])
            for x in (*args, *kwargs.values())
        ):
            dynamo.exc.unimplemented(
                gb_type="autograd.Function under torch.func",
                context=self.fn_cls.__name__,
                explanation="The graph would differentiate its forward, and not call its backward.",
                hints=["Compile without fullgraph=True."],
            )
        return usual(self, tracer, args, kwargs)

    return call_apply


_EAGER = {"tag_activation_checkpoint": checkpointed, "autograd_function_apply": applied}
