import os
import sys
from pathlib import Path

from tests import checkout, native

_HERE = Path(__file__).parent

runtime_headers = native.package_folder("torch").parent / "nvidia" / "cu13" / "include"
if not runtime_headers.is_dir():
    sys.exit(f"The emulation needs a build of torch for CUDA 13, and {sys.executable} has none. Run make test-cuda.")
driver = native.build_driver("emulation", [_HERE / "native"], [runtime_headers])
checkout.become_python(
    EMULATED_CUDA_DRIVER=str(driver),
    LD_PRELOAD=str(driver),
    TRITON_LIBCUDA_PATH=str(driver.parent),
    PYTHONPATH=os.pathsep.join([str(_HERE / "startup"), checkout.search_path()]),
    TORCHINDUCTOR_COMPILE_THREADS="1",  # A binary can be launched only in a process that has seen its source.
    USE_PYTORCH_KERNEL_CACHE="0",
)
