"""Running out of memory is what batch-size finders look for."""

import pytest
import torch

import opwire.torch


@pytest.mark.parametrize(
    "make", [lambda n: torch.ones(n).npu(), lambda n: torch.rand(n, device="npu")]
)
def test_it_is_pytorchs_error_and_opwires(make):
    with opwire.connect("embedded", memory_limit="16MiB"):
        with pytest.raises(torch.OutOfMemoryError, match=r"^NPU out of memory\. ") as caught:
            make(2**23).sum().item()
        assert isinstance(caught.value, opwire.OutOfMemoryError)
        assert make(4).sum().item() <= 4


def test_opwires_own_calls_keep_their_words():
    with (
        opwire.connect("embedded", memory_limit="16MiB"),
        pytest.raises(opwire.OutOfMemoryError, match=r"^(?!.*NPU)"),
    ):
        opwire.random.normal(size=2**23).numpy()


def test_a_batch_size_finder_retries(remote):
    from accelerate.utils import find_executable_batch_size  # noqa: PLC0415

    sizes = []

    @find_executable_batch_size(starting_batch_size=2**31, reduce_batch_size_fn=lambda: 8)
    def step(size):
        sizes.append(size)
        return torch.randn(size, device="npu").sort()[0][0].item()

    step()
    assert sizes == [2**31, 8]
