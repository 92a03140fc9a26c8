"""The operators in two phases: one checks and plans, and the other queues the work.

Kernels take their scratch memory from the engine, so the workspace size is always 0.
"""

from typing import Any, TypeAlias

from opwire.aclnn.constants import ACLNN_SUCCESS
from opwire.aclnn.executors import Operands, aclOpExecutor, launch
from opwire.aclnn.plans import ADDR_DTYPES, plan_addr, plan_im2col
from opwire.aclnn.status import aclnn_status, first_phase, require_present
from opwire.prims.core import require_dtype, require_shape

__all__ = [
    "aclnnAddr", "aclnnAddrGetWorkspaceSize", "aclnnIm2col", "aclnnIm2colGetWorkspaceSize",
    "aclnnInplaceAddr", "aclnnInplaceAddrGetWorkspaceSize",
]  # fmt: skip

# The workspace size, the executor and the status.
Planned: TypeAlias = tuple[int, aclOpExecutor | None, int]


@first_phase
def aclnnIm2colGetWorkspaceSize(
    self: Any, kernelSize: Any, dilation: Any, padding: Any, stride: Any, out: Any
) -> Planned:
    """Plan `im2col` into `out`, which may have any dtype. Returns (size, executor, status)."""
    require_present(kernelSize=kernelSize, dilation=dilation, padding=padding, stride=stride)
    operands = Operands(self=self, out=out)
    image, target = operands.specs
    plan = plan_im2col(image, kernelSize, dilation, padding, stride)
    require_shape("out", target, plan.shape)  # even an empty one, unlike addr's
    return 0, aclOpExecutor("aclnnIm2col", plan, operands), ACLNN_SUCCESS


@aclnn_status
def aclnnIm2col(workspace: int | None, workspaceSize: int, executor: Any, stream: Any) -> int:
    """Queue a planned `im2col` on the stream. Returns the status."""
    return launch("aclnnIm2col", workspace, workspaceSize, executor, stream)


@first_phase
def aclnnAddrGetWorkspaceSize(
    self: Any, vec1: Any, vec2: Any, betaOptional: Any, alphaOptional: Any, out: Any
) -> Planned:
    """Plan `addr` into `out`, cast to its dtype. Returns (size, executor, status)."""
    operands = Operands(self=self, vec1=vec1, vec2=vec2, out=out)
    base, first, second, target = operands.specs
    require_dtype("out", target, ADDR_DTYPES)
    plan = plan_addr(base, first, second, betaOptional, alphaOptional)
    return 0, aclOpExecutor("aclnnAddr", plan, operands), ACLNN_SUCCESS


@aclnn_status
def aclnnAddr(workspace: int | None, workspaceSize: int, executor: Any, stream: Any) -> int:
    """Queue a planned `addr` on the stream. Returns the status."""
    return launch("aclnnAddr", workspace, workspaceSize, executor, stream)


@first_phase
def aclnnInplaceAddrGetWorkspaceSize(
    selfRef: Any, vec1: Any, vec2: Any, betaOptional: Any, alphaOptional: Any
) -> Planned:
    """Plan `addr_`. Returns (size, executor, status)."""
    operands = Operands(selfRef=selfRef, vec1=vec1, vec2=vec2, out=selfRef)
    base, first, second, _ = operands.specs
    plan = plan_addr(base, first, second, betaOptional, alphaOptional, in_place=True)
    return 0, aclOpExecutor("aclnnInplaceAddr", plan, operands), ACLNN_SUCCESS


@aclnn_status
def aclnnInplaceAddr(workspace: int | None, workspaceSize: int, executor: Any, stream: Any) -> int:
    """Queue a planned `addr_` on the stream. Returns the status."""
    return launch("aclnnInplaceAddr", workspace, workspaceSize, executor, stream)
