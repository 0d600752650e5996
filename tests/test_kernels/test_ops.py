import json
import runpy

import pytest
import torch

from autotune.base.errors import BadInput
from autotune.batch import loading
from autotune.batch.messages import Plan
from autotune.batch.shapes import read_shapes
from autotune.batch.tuner import ShapeTuner
from autotune.cli import main
from autotune.core.entry import Entry, Key, Record
from autotune.store.cache import FileStore
from autotune.tuning.policy import supervising

# The shape file, then the FLOPs and bytes of each launch.
TRITON_OPS = {
    "gemm": ("M,N,K,layout\n3,5,7,nt", [(210, 142)]),
    "gemm, batched": ("B,M,N,K,layout\n3,3,5,7,tn", [(630, 426)]),
    "scaled_gemm": ("M,N,K\n3,5,7", [(210, 118)]),
    "scaled_gemm, fp8 batch": ("B,M,N,K,q_dtype_w,outdtype\n2,3,5,7,torch.float8_e4m3fn,fp32", [(420, 296)]),
    "rmsnorm": ("tokens,hidden,dtype\n3,10,fp32", [(120, 280)]),
    "conv2d": ("N,C,H,W,K,R,S,stride,pad\n1,2,5,5,3,3,3,2,1", [(972, 262)]),
    "fused_moe": ("token,model_dim,inter_dim,expert,topk\n3,8,4,2,2", [(768, 352), (384, 272)]),
}


def tuned(name, text, tmp_path):
    """Each launch takes one microsecond."""
    source = loading.find(name)
    (tmp_path / "shapes.csv").write_text(text)
    [shape] = read_shapes(tmp_path / "shapes.csv", source.load())
    changes = {"isolate": False, "budget": 2, "do_bench": lambda *_, **__: 1e-3}
    tuner = ShapeTuner(Plan(source=source, devices=["cpu"], changes=changes), "cpu", 1)
    with supervising(**tuner.changes) as resolutions:
        outcome = tuner.tune(shape, resolutions)
    assert outcome.failure is None and {finding.row["checked"] for finding in outcome.results} == {"reference"}
    assert len({finding.row["check"] for finding in outcome.results}) == 1  # Or a model could not use them all.
    return [(round(finding.row["tflops"] * 1e6), round(finding.row["gbps"] * 1e3)) for finding in outcome.results]


@pytest.mark.interpreter
@pytest.mark.parametrize("name", TRITON_OPS)
def test_a_triton_op_tunes_and_counts_its_work(name, tmp_path):
    text, work = TRITON_OPS[name]
    assert tuned(name.partition(",")[0], text, tmp_path) == work


def test_cpu_gemm_tunes_and_counts_its_work(tmp_path):
    assert tuned("cpu_gemm", "M,N,K\n3,5,7", tmp_path) == [(210, 284)]


def test_cpu_gemm_compiles_a_config_once_in_a_process_even_if_its_module_is_made_again(monkeypatch):
    from autotune_kernels import cpu_gemm

    config = {"MR": 4, "NV": 1, "KC": 256, "NC": 256}
    cpu_gemm.cpu_gemm.fn(1, 1, 1, **config)
    again = runpy.run_path(cpu_gemm.__file__, run_name="autotune_kernels.again")
    monkeypatch.delattr("subprocess.run")
    assert again["cpu_gemm"].fn(1, 1, 1, **config)(torch.full((1, 1), 2.0), torch.full((1, 1), 3.0)).item() == 6


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("conv2d", "N,C,H,W,K,R,S\n1,1,2,2,1,4,4", "line 2: the dilated filter is larger"),
        ("fused_moe", "tokens,hidden,inner,experts,top_k\n1,8,8,2,3", "line 2: top_k is more"),
        ("scaled_gemm", "M,N,K\n1,1,131072", "line 2: K is 131072"),
        ("cpu_gemm", "M,N,K,dtype\n1,1,1,torch.bfloat16", "line 2, column dtype"),
    ],
)
def test_a_shape_that_an_op_cannot_take_is_refused_as_it_is_read(tmp_path, name, text, message):
    (tmp_path / "shapes.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_shapes(tmp_path / "shapes.csv", loading.find(name).load())


@pytest.mark.interpreter
def test_a_tuned_moe_layer_is_exported_for_vllm(tmp_path):
    tuned("fused_moe", TRITON_OPS["fused_moe"][0], tmp_path)
    assert main(["export", str(tmp_path / "vllm"), "--format", "vllm"]) == 0
    [path] = (tmp_path / "vllm").iterdir()
    assert path.name.startswith("E=2,N=4,device_name=interpreter") and list(json.loads(path.read_text())) == ["4"]


def store_layer(cache, tokens, experts=8, model="NVIDIA H100 80GB HBM3", checked="reference"):
    """BLOCK_M=32 wins neither GEMM, and is the best for both."""
    halves = [({"N": 384, "K": 1024}, [1, 2, 9]), ({"N": 1024, "K": 384, "scale.dtype": "float32"}, [9, 2, 1])]
    for sizes, times in halves:
        signature = {"x.dtype": "bfloat16", "tokens": tokens, "EXPERTS": experts, "TOP_K": 2, **sizes}
        where = {"device": f"{model} (sm_90a, 132 CUs)", "compiler": "triton 3.9.0+0"}
        key = Key(kernel="grouped_gemm_kernel", code="0" * 16, signature=signature, **where)
        rest = {"BLOCK_N": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 3}
        trial = {"status": "ok", "spread_us": None, "metric": None, "message": "", "check": "", "checked": checked}
        records = [Record(config={"BLOCK_M": 16 << i, **rest}, us=us, **trial) for i, us in enumerate(times)]
        spent = {"timer": "race", "space": "", "declared_count": 3, "declared": "", "seconds": 1.0, "revision": None}
        FileStore(cache).commit(key, Entry(key=key, winner=records[times.index(1)].id, records=records, **spent))


def test_vllm_gets_for_each_batch_size_the_config_that_is_best_for_both_gemms(cache, tmp_path):
    for tokens in 128, 24:
        store_layer(cache, tokens)
    (path := tmp_path / "moe.json").write_text('{"64": {"BLOCK_SIZE_M": 1}}')
    assert main(["export", str(path), "--format", "vllm", "--append"]) == 0
    tile = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128}
    config = {**tile, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3}
    assert path.read_text() == json.dumps({"24": config, "64": {"BLOCK_SIZE_M": 1}, "128": config}, indent=4) + "\n"


def test_vllms_export_warns_of_the_unchecked_configs_that_it_writes(cache, tmp_path, logged):
    store_layer(cache, 1)
    store_layer(cache, 2, checked="none")
    store_layer(cache, 3, experts=72, checked="none")
    path = tmp_path / "E=8,N=384,device_name=NVIDIA_H100_80GB_HBM3.json"
    assert main(["export", str(path), "--format", "vllm"]) == 0
    [warning] = logged()
    assert "2 unchecked winners" in warning and warning.count("tokens=2") == warning.count("tokens=") == 2


@pytest.mark.parametrize("content", ['{"name": "mine"}', "[]", "notes"])
def test_a_file_that_is_not_vllms_is_not_replaced(cache, tmp_path, content):
    store_layer(cache, 1)
    (path := tmp_path / "mine.json").write_text(content)
    assert main(["export", str(path), "--format", "vllm"]) == 2
    assert path.read_text() == content


def test_several_layers_need_a_folder_or_one_of_vllms_names(cache, tmp_path):
    for experts in 8, 72:
        store_layer(cache, 1, experts)
    names = [f"E={experts},N=384,device_name=NVIDIA_H100_80GB_HBM3.json" for experts in (72, 8)]
    statuses = [main(["export", str(tmp_path / out), "--format", "vllm"]) for out in ("moe.json", "all", names[0])]
    assert statuses == [2, 0, 0]
    assert sorted(path.name for path in (tmp_path / "all").iterdir()) == names
    assert list(tmp_path.glob("*.json")) == [tmp_path / names[0]]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("NVIDIA H200 NVL", "NVIDIA_H200"),
        ("NVIDIA GH200 480GB", "NVIDIA_GH200_480GB"),
        ("NVIDIA A100-SXM4-80GB", "NVIDIA_A100-SXM4-80GB"),
        ("AMD Instinct MI300X VF", "AMD_Instinct_MI300X"),
        ("AMD Instinct MI300X HF", "AMD_Instinct_MI300X_HF"),
        ("AMD Instinct MI325X VF", "AMD_Instinct_MI325X"),
        ("AMD Instinct MI250X / MI250", "AMD_Instinct_MI250X_MI250"),
        ("Radeon RX 7900 XT", "AMD_Radeon_RX7900XTX"),
        ("AMD Radeon RX 9070", "AMD_Radeon_RX9070XT"),
        ("AMD Radeon AI PRO R9700", "AMD_Radeon_R9700"),
        ("AMD Radeon 890M Graphics", "AMD_Radeon_890M"),
        ("Radeon 8060S Graphics", "AMD_Radeon_8060S"),
    ],
)
def test_a_file_has_the_name_that_vllm_looks_for_on_that_gpu(cache, tmp_path, model, name):
    store_layer(cache, 1, model=model)
    assert main(["export", str(tmp_path / "all"), "--format", "vllm"]) == 0
    assert [path.name for path in (tmp_path / "all").iterdir()] == [f"E=8,N=384,device_name={name}.json"]
