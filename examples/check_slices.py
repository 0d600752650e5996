"""Check only the part of an output that matters: here, the rows of a padded batch that are in use.

python examples/check_slices.py
"""

import os

import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

import triton
import triton.language as tl

import profiler
from autotune import Space, autotune


@autotune(
    Space(ROWS=[4, 16], COLUMNS=[32, 64]),  # 32 columns are too few for the rows below, and the check finds that.
    key=["used", "width"],
    reference=lambda x: x.softmax(-1),
    manual_check=lambda out, ref, used: profiler.assert_close(out[:used], ref[:used]),
)
@triton.jit
def softmax(x, out, used, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + rows * width + columns, columns < width, -float("inf"))
    powers = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(out + rows * width + columns, powers / tl.sum(powers, 1)[:, None], (rows < used) & (columns < width))


def main():
    torch.manual_seed(0)
    x, used = torch.randn(32, 50, device=DEVICE), 20
    out = torch.zeros_like(x)
    softmax[lambda meta: (triton.cdiv(used, meta["ROWS"]),)](x, out, used, x.shape[1])
    print(f"{softmax.report}\n")

    # The same checks work with no tuning, in a test or at a prompt.
    expected = x.softmax(-1)
    profiler.manual_check(out, expected, index=np.s_[:used])
    profiler.manual_check(out, expected, lambda out, ref: torch.equal(out.argmax(1), ref.argmax(1)), index=np.s_[:4])
    print("The rows in use are right.")
    try:
        profiler.manual_check(out, expected, index=np.s_[used - 2 : used + 2])
    except profiler.Mismatch as mismatch:
        print(f"A slice that reaches into the padding is not:\n{mismatch}")


if __name__ == "__main__":
    main()
