import pytest
import torch

from draftwood.cli import main
from draftwood.verify_kernels.backends import find_device
from draftwood.verify_kernels.errors import UnsupportedError


@pytest.fixture
def old_driver(monkeypatch):
    """torch counts GPUs through NVML, which any driver answers, and fails only when it starts CUDA."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)


def test_a_gpu_that_torch_cannot_use_is_never_passed_over_in_silence(old_driver, caplog, capsys):
    assert find_device("cpu").type == "cpu"
    assert not caplog.text
    assert find_device("auto").type == "cpu"
    assert "too old" in caplog.text
    with pytest.raises(UnsupportedError, match="too old"):
        find_device("cuda")
    assert main(["selftest"]) != 0
    assert "too old" in capsys.readouterr().err
