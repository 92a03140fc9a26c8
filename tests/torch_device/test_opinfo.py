"""A quick part of what `opinfo.py` runs in full."""

import pytest

NAMES = """
    add addmm arange argmax cat clamp cumsum digamma div.trunc_rounding fft.irfft gather index_put
    lgamma linalg.det linalg.eigvals linalg.solve linalg.svd log_softmax masked_fill matmul
    max.reduction_with_dim median nn.functional.avg_pool2d nn.functional.batch_norm
    nn.functional.conv2d nn.functional.conv_transpose2d nn.functional.cross_entropy
    nn.functional.embedding nn.functional.group_norm nn.functional.interpolate.bicubic
    nn.functional.layer_norm nn.functional.linear nn.functional.max_pool2d pow scatter_reduce.amax
    sort unique var linalg.solve_triangular nn.functional.adaptive_max_pool2d
    nn.functional.embedding_bag nn.functional.softshrink nonzero_static roll unique_consecutive
    linalg.lu linalg.lu_solve geqrf ormqr igamma
""".split()  # noqa: SIM905

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", NAMES)
def test_entry_passes(embedded, name):
    from tests.torch_device import opinfo  # noqa: PLC0415  (it takes seconds to load)

    op = opinfo.entries()[name]
    for gradients in {False, op.supports_autograd}:
        assert opinfo.check(op, gradients=gradients, most=12) == (opinfo.PASSES, "")
