"""Awkward shapes for each Triton kernel. A case gives the kernel's answer and PyTorch's."""

import torch
import torch.nn.functional as F

from autotune_kernels import conv2d, fused_moe, gemm, rmsnorm, scaled_gemm


def _gemm(M, N, K, transposed=False):
    def case(rand):
        a, b = (rand(K, M).T, rand(N, 2 * K).T[::2]) if transposed else (rand(M, K), rand(K, N))
        return gemm.gemm(a, b), a.float() @ b.float()

    return gemm.gemm_kernel, case


def _batched(B, M, N, K, shared=False):
    def case(rand):
        a, b = rand(B, M, K), rand(N, K).T.expand(B, K, N) if shared else rand(B, K, N)
        return gemm.batched_gemm(a, b), a.float() @ b.float()

    return gemm.batched_gemm_kernel, case


def _scaled(dtype, *batch, M, N, K, transposed=False):
    def case(rand):
        a, b = ((40 * rand(*batch, *size)).clamp(-128, 127).to(dtype) for size in [(M, K), (K, N)])
        a, b = (a.mT.contiguous().mT, b) if transposed else (a, b.mT.contiguous().mT)
        a_scale, b_scale = rand(*batch, M, 1) / 64, rand(*batch, 1, N) / 64
        expected = (a.float() * a_scale.float()) @ (b.float() * b_scale.float())
        return scaled_gemm.scaled_gemm(a, b, a_scale, b_scale, a_scale.dtype), expected

    return scaled_gemm.scaled_gemm_kernel, case


def _rmsnorm(*shape, sliced=False):
    def case(rand):
        x, weight = rand(*shape[:-1], shape[-1] + 3)[..., 3:] if sliced else rand(*shape), rand(shape[-1])
        wide = x.float()
        return rmsnorm.rmsnorm(x, weight), wide / (wide.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight

    return rmsnorm.rmsnorm_kernel, case


def _conv2d(x_shape, w_shape, layout=torch.contiguous_format, **options):
    def case(rand):
        x, weight = (rand(*shape).contiguous(memory_format=layout) for shape in (x_shape, w_shape))
        return conv2d.conv2d(x, weight, **options), F.conv2d(x.float(), weight.float(), **options)

    return conv2d.conv2d_kernel, case


def _moe(tokens, hidden, inner, experts, top_k, favourite=False):
    def case(rand):
        x, w1, w2 = rand(tokens, hidden), rand(experts, 2 * inner, hidden) / 4, rand(experts, hidden, inner) / 4
        logits = rand(tokens, experts).float()
        logits[:, 1] += 99 * favourite
        return fused_moe.fused_moe(x, w1, w2, logits, top_k), fused_moe.reference(x, w1, w2, logits, top_k)

    return fused_moe.grouped_gemm_kernel, case


CASES = {
    "gemm, ragged": _gemm(35, 67, 45),
    "gemm, one element": _gemm(1, 1, 1),
    "gemm, strided": _gemm(17, 9, 70, transposed=True),
    "rmsnorm, ragged": _rmsnorm(2, 3, 77, sliced=True),
    "rmsnorm, long rows": _rmsnorm(3, 1100),
    "conv2d, all options": _conv2d((2, 5, 9, 8), (7, 5, 3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
    "conv2d, channels last": _conv2d((1, 19, 5, 5), (35, 19, 1, 1), torch.channels_last),
    "moe, ragged": _moe(7, 40, 24, 5, 2),
    "moe, one busy expert": _moe(19, 70, 9, 3, 1, favourite=True),
    "batched gemm, ragged": _batched(3, 35, 9, 45),
    "batched gemm, one weight": _batched(2, 5, 7, 3, shared=True),
    "scaled gemm, int8": _scaled(torch.int8, M=15, N=67, K=70),
    "scaled gemm, fp8 batch": _scaled(torch.float8_e4m3fn, 3, M=5, N=9, K=133, transposed=True),
}


def random_tensors(dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)
