import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import profiler
from autotune.cli import main
from autotune_kernels import cpu_gemm as module
from autotune_kernels.cpu_gemm import SPACE, cpu_gemm
from tests.test_kernels.cases import random_tensors

SMALL_PANELS = {"MR": 3, "NV": 2, "KC": 8, "NC": 40}


@settings(max_examples=60)
@given(st.integers(0, 30), st.integers(0, 150), st.integers(0, 40), st.sampled_from([SMALL_PANELS, *list(SPACE)[-1:]]))
def test_any_shape_is_right_and_nothing_beside_c_is_written(M, N, K, config):
    rand, storage = random_tensors(torch.float32), torch.full((M * N + 200,), 7.0)
    a, b, c = rand(M, K), rand(K, N), storage[100 : 100 + M * N].view(M, N)
    profiler.assert_close(cpu_gemm.fn(M, N, K, **config)(a, b, c), a @ b)
    assert (storage[:100] == 7).all() and (storage[100 + M * N :] == 7).all()


@pytest.mark.parametrize(("a", "message"), [(torch.ones(3, 2), "this is cpu_gemm"), (torch.ones(2, 2).T, "contiguous")])
def test_operands_that_the_c_code_would_misread_are_refused(a, message):
    with pytest.raises(ValueError, match=message):
        cpu_gemm.fn(2, 2, 2, **SMALL_PANELS)(a, torch.ones(2, 2))


class TestDemo:
    @pytest.fixture(autouse=True)
    def no_gpu(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    @pytest.fixture
    def four_configs(self):
        """Between them, they have every tile height and width."""
        tiles = [(4, 4), (6, 3), (8, 2), (12, 1)]
        cpu_gemm.configs = [config for config in SPACE if (config["MR"], config["NV"]) in tiles and config["KC"] == 256]
        yield
        cpu_gemm.configs = SPACE

    def test_it_tunes_and_then_loads(self, capsys, four_configs):
        printed = []
        for _ in range(2):
            cpu_gemm.cache.clear()
            assert main(["demo"]) == 0
            printed.append(capsys.readouterr().out)
        assert all(name in printed[0] for name in ("winner", "first config", "torch.mm", "GFLOP/s"))
        assert printed[0].count(" ok") == 4
        assert ["came from the cache" in text for text in printed] == [False, True]

    def test_it_takes_a_size(self, capsys, four_configs):
        assert main(["demo", "--size", "37"]) == 0
        assert "37x37x37" in capsys.readouterr().out

    @pytest.mark.parametrize("size", ["0", "-1", "1.5", "32769"])
    def test_a_bad_size_is_refused(self, size, capsys):
        with pytest.raises(SystemExit, match="2"):
            main(["demo", "--size", size])
        assert "is not a whole number from 1 to 32768" in capsys.readouterr().err

    def test_with_no_compiler_it_says_what_to_install(self, capsys, monkeypatch):
        monkeypatch.setattr(module, "COMPILER", ["no-such-cc"])
        assert main(["demo"]) == 1
        assert "apt install build-essential" in capsys.readouterr().err

    def test_bad_usage_exits_with_2(self):
        with pytest.raises(SystemExit) as raised:
            main(["dmeo"])
        assert raised.value.code == 2
