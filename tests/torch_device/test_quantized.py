"""ATen's quantised products, and models that torchao has quantised."""

import copy

import pytest
import torch

import opwire
import opwire.torch

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("embedded")


def assert_near(found, expected):
    error = (found.cpu().double() - expected).norm() / expected.norm()
    assert error < (1e-5 if found.dtype is torch.float32 else 8e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_aten_products_agree_with_the_cpu(dtype):
    torch.manual_seed(0)
    x, scales = torch.randn(3, 128).to(dtype), torch.randn(4, 16, 2).to(dtype)
    codes = torch.randint(-128, 128, (16, 128), dtype=torch.int8)
    found = aten._weight_int8pack_mm(x.npu(), codes.npu(), scales[0, :, 0].npu())
    expected = aten._weight_int8pack_mm(x.float(), codes, scales[0, :, 0].float().contiguous())
    assert_near(found, expected)

    codes = codes.int() & 15
    packed = aten._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().npu(), 4)
    assert (packed.shape, packed.dtype) == ((2, 2, 32, 2), torch.int32)
    on_cpu = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    expected = aten._weight_int4pack_mm_for_cpu(x.float(), on_cpu, 32, scales.float())
    assert_near(aten._weight_int4pack_mm(x.npu(), packed, 32, scales.npu()), expected)
    with pytest.raises((ValueError, RuntimeError), match="qScaleAndZeros has shape"):
        aten._weight_int4pack_mm(x.npu(), packed, 64, scales.npu())


def matrix_of(weight):
    if weight.qdata.dtype is torch.int8:
        return weight.cpu().dequantize().double()
    codes = (weight.qdata.cpu()[..., None] << 28 - 4 * torch.arange(8, dtype=torch.int32)) >> 28
    scales, zeros = (x.cpu().T.repeat_interleave(32, 1) for x in (weight.scale, weight.zero_point))
    return (codes.flatten(1).double() - zeros) * scales


CONFIGS = {
    "int8": lambda ao: ao.Int8WeightOnlyConfig(),
    "int8-whole": lambda ao: ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
    "int8-groups": lambda ao: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "intx": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4": lambda ao: ao.Int4WeightOnlyConfig(32, int4_packing_format="plain_int32"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_torchao_weights_are_not_expanded(name):
    ao = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    original, x = torch.nn.Linear(128, 24).bfloat16(), torch.randn(2, 3, 128).bfloat16()
    original.weight.data += 0.03  # so that zero points matter
    layer = copy.deepcopy(original).npu()
    ao.quantize_(layer, CONFIGS[name](ao))
    matrix = matrix_of(layer.weight)
    assert (matrix - original.weight).norm() < 0.1 * matrix.norm()

    torch._dynamo.reset()
    for run in (layer, torch.compile(layer, fullgraph=True)):
        on_device = x.npu()
        with torch.no_grad():
            run(on_device)
            with opwire.profile() as profile:
                found = run(on_device).cpu()
        assert_near(found, x.double() @ matrix.T + original.bias)
        assert set(profile.operators()) == {"quantized_matmul", "read"}

    on_device.requires_grad_()
    layer(on_device).sum().backward()
    assert_near(on_device.grad, matrix.sum(0).expand(2, 3, 128))
