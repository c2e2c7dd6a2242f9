import os

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Tests spend their time in LLVM, on programs that run once. The HLO is optimised as usual.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["AUTOSHARD_VERIFY"] = "1"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def cudnn_on_cpu(monkeypatch):
    from tests.cudnn import replace_kernels  # JAX must find the settings above.

    replace_kernels(monkeypatch)
