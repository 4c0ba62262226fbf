"""Mocks of the mHC operators, from the vendor's documents. A backward uses only what it is handed."""

import numpy as np

from tests.backends.npu.arrays import FP32, HALF, array, garbage, need, sigmoid, tensor

ALIGNED = 8  # The 950 pads each row of its Sinkhorn buffers to this.
MOST_TOKENS = 65536


def _rounds(x, eps, num_iters, out_flag):
    """The result, and the matrix [2*iters, T, n, n] and divisor [2*iters, T, n] of each half round."""
    logits = array("x", x, FP32, None, x.shape[-1], x.shape[-1])
    need(logits.shape[-1] in (4, 6, 8), "n must be 4, 6 or 8")
    need(1 <= num_iters <= 100, "num_iters must be from 1 to 100")
    need(not out_flag or len(x) <= MOST_TOKENS, f"with out_flag=1, T must be at most {MOST_TOKENS}")
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    norms, sums = [powers / powers.sum(-1, keepdims=True)], [garbage(logits.shape[:2])]
    matrix = norms[0] + np.float32(eps)
    for step in range(1, 2 * num_iters):
        axis = -2 if step % 2 else -1
        sums.append(matrix.sum(axis) + np.float32(eps))
        matrix = matrix / np.expand_dims(sums[-1], axis)
        norms.append(matrix)
    return tensor(matrix), np.stack(norms), np.stack(sums)


def _undo_rounds(grad, norms, sums):
    for step in range(len(norms) - 1, 0, -1):
        axis = -2 if step % 2 else -1
        grad = (grad - np.sum(grad * norms[step], axis, keepdims=True)) / np.expand_dims(sums[step], axis)
    return tensor(norms[0] * (grad - np.sum(grad * norms[0], -1, keepdims=True)))


def sinkhorn(x, *, eps=1e-6, num_iters=20, out_flag=0):
    y, *history = _rounds(x, eps, num_iters, out_flag)
    if not out_flag:
        return y, None, None
    padded = (np.concatenate([a, garbage((*a.shape[:-1], ALIGNED - a.shape[-1]))], -1) for a in history)
    return y, *(tensor(buffer.ravel()) for buffer in padded)


def sinkhorn_backward(grad_y, norm, total):
    t, n, _ = grad_y.shape
    norms = array("norm", norm, FP32, None).reshape(-1, t, n, ALIGNED)[..., :n]
    sums = array("sum", total, FP32, None).reshape(-1, t, ALIGNED)[..., :n]
    return _undo_rounds(array("grad_y", grad_y, FP32, t, n, n), norms, sums)


def omni_sinkhorn(x, *, out_flag=0, eps=1e-6, num_iters=20):
    y, *history = _rounds(x, eps, num_iters, out_flag)
    return y, *(tensor(np.moveaxis(a, 1, -1)) if out_flag else None for a in history)


def omni_sinkhorn_grad(grad_output, norm_out, sum_out):
    t, n, _ = grad_output.shape
    history = array("norm_out", norm_out, FP32, None, n, n, t), array("sum_out", sum_out, FP32, None, n, t)
    return _undo_rounds(array("grad_output", grad_output, FP32, t, n, n), *(np.moveaxis(a, -1, 1) for a in history))


def _streams(x):
    values = array("x", x, HALF, None, None, None)
    t, n, d = values.shape
    need(n in (4, 6, 8), "n must be 4, 6 or 8")
    need(d % 64 == 0 and 512 <= d <= 16384, "D must be a multiple of 64 from 512 to 16384")
    need(t <= MOST_TOKENS, f"T must be at most {MOST_TOKENS}")
    return values, t, n, d


def _parameters(phi, alpha, gamma, n, d):
    need(gamma is None, "the mock has no gamma")
    per_row = np.repeat(array("alpha", alpha, FP32, 3), [n, n, n * n])
    return array("phi", phi, FP32, 2 * n + n * n, n * d), per_row


def pre(x, phi, alpha, bias, *, gamma=None, norm_eps=1e-6, hc_eps=1e-6, out_flag=0):
    streams, t, n, d = _streams(x)
    phi, alpha = _parameters(phi, alpha, gamma, n, d)
    v = streams.reshape(t, n * d)
    inv_rms, h_mix = 1 / np.sqrt(np.mean(v * v, 1) + np.float32(norm_eps)), v @ phi.T
    z = alpha * h_mix * inv_rms[:, None] + array("bias", bias, FP32, len(phi))
    h_pre = sigmoid(z[:, :n]) + np.float32(hc_eps)
    h_in = tensor((h_pre[:, :, None] * streams).sum(1), x.dtype)
    kept = (tensor(a) if out_flag else None for a in (inv_rms, h_mix, h_pre))
    return h_in, tensor(2 * sigmoid(z[:, n : 2 * n])), tensor(z[:, 2 * n :].reshape(t, n, n)), *kept


def pre_backward(
    x, phi, alpha, d_in, d_post, d_res, inv_rms, h_mix, h_pre, h_post, gamma=None, hc_eps=1e-6, grad_x_post=None
):
    streams, t, n, d = _streams(x)
    phi, alpha = _parameters(phi, alpha, gamma, n, d)
    v, d_in = streams.reshape(t, n * d), array("grad_h_in", d_in, [x.dtype], t, d)
    inv_rms, h_mix = array("inv_rms", inv_rms, FP32, t)[:, None], array("h_mix", h_mix, FP32, t, len(phi))
    h_pre, h_post = array("h_pre", h_pre, FP32, t, n), array("h_post", h_post, FP32, t, n)
    gate = h_pre - np.float32(hc_eps)
    dz = np.hstack(
        [
            (streams * d_in[:, None]).sum(2) * gate * (1 - gate),
            array("grad_h_post", d_post, FP32, t, n) * h_post * (1 - h_post / 2),
            array("grad_h_res", d_res, FP32, t, n, n).reshape(t, n * n),
        ]
    )
    d_mix, d_inv_rms = dz * alpha * inv_rms, np.sum(dz * alpha * h_mix, 1, keepdims=True)
    dx = (d_mix @ phi - d_inv_rms * inv_rms**3 * v / (n * d)).reshape(t, n, d) + h_pre[:, :, None] * d_in[:, None]
    if grad_x_post is not None:
        dx += array("grad_x_post", grad_x_post, [x.dtype], t, n, d)
    d_alpha = np.add.reduceat((dz * h_mix * inv_rms).sum(0), [0, n, 2 * n])
    return tensor(dx, x.dtype), tensor(d_mix.T @ v), tensor(d_alpha), tensor(dz.sum(0)), tensor(garbage((n, d)))


def omni_pre(x, *args, **keywords):
    need(x[0].numel() <= 65535, "n * D must be at most 65535")
    return pre(x, *args, **keywords)


def omni_pre_grad(x, *args, **keywords):
    need(x[0].numel() <= 65535, "n * D must be at most 65535")
    return pre_backward(x, *args, **keywords)


def _post_inputs(x, h_res, h_out, h_post, checked):
    streams, t, n, d = checked(x)
    h_res, h_post = array("h_res", h_res, FP32, t, n, n), array("h_post", h_post, FP32, t, n)
    return streams, h_res, array("h_out", h_out, [x.dtype], t, d)[:, None, :], h_post[:, :, None]


def post(x, h_res, h_out, h_post, checked=_streams):
    streams, h_res, h_out, h_post = _post_inputs(x, h_res, h_out, h_post, checked)
    return tensor(h_res.swapaxes(1, 2) @ streams + h_post * h_out, x.dtype)


def post_backward(grad_y, x, h_res, h_out, h_post, checked=_streams):
    streams, h_res, h_out, h_post = _post_inputs(x, h_res, h_out, h_post, checked)
    grad = array("grad_y", grad_y, [x.dtype], *x.shape)
    return (
        tensor(h_res @ grad, x.dtype),
        tensor(streams @ grad.swapaxes(1, 2)),
        tensor((h_post * grad).sum(1), x.dtype),
        tensor((h_out * grad).sum(2)),
    )


# CANN's operators for A2 and A3, from their kernels' source.


def _cann_streams(x, *leading):
    values = array("x", x, HALF, *leading, None, None)
    need(values.shape[-2] == 4, "n must be 4")
    need(values.shape[-1] % 128 == 0 and values.shape[-1] < 100000, "D must be a multiple of 128 under 100000")
    return values


def _hf32(values):
    """The matmul's operands, cut to 10 bits of mantissa, which is no more than the hardware keeps."""
    return ((values.view(np.int32) + 2**12) & -(2**13)).view(np.float32)


def cann_pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps, norm_eps, out_flag):
    streams = _cann_streams(x, None, None)
    b, s, n, d = streams.shape
    need(hc_mult == n and num_iters == 20, "hcMult must be n, and numIters 20")
    phi, alpha = _parameters(phi, alpha, None, n, d)
    v = streams.reshape(b, s, n * d)
    inv_rms, before_norm = 1 / np.sqrt(np.mean(v * v, -1, keepdims=True) + np.float32(norm_eps)), v @ _hf32(phi).T
    z = before_norm * inv_rms * alpha + array("bias", bias, FP32, len(phi))
    h_pre = sigmoid(z[..., :n]) + np.float32(hc_eps)
    h_res, norms, sums = _rounds(tensor(z[..., 2 * n :].reshape(b * s, n, n)), hc_eps, num_iters, False)
    kept = h_pre, before_norm, inv_rms, sums.reshape(-1, b, s, n), norms.reshape(-1, b, s, n, n)
    return (
        tensor((h_pre[..., None] * streams).sum(2), x.dtype),
        tensor(2 * sigmoid(z[..., n : 2 * n])),
        h_res.view(b, s, n * n),
        *(tensor(a if out_flag else []) for a in kept),
    )


def cann_pre_sinkhorn_backward(d_in, d_post, d_res, x, phi, alpha, bias, h_pre, before_norm, inv_rms, sums, norms, eps):
    streams = _cann_streams(x, None, None)
    b, s, n, d = streams.shape
    phi, alpha = _parameters(phi, alpha, None, n, d)

    def by_token(name, given, width, dtypes=FP32):
        return array(name, given, dtypes, b, s, width).reshape(b * s, width)

    streams, d_in = streams.reshape(b * s, n, d), by_token("gradHin", d_in, d, [x.dtype])
    h_pre, inv_rms = by_token("hPre", h_pre, n), by_token("invRms", inv_rms, 1)
    normed, v = by_token("hcBeforeNorm", before_norm, len(phi)) * inv_rms, streams.reshape(b * s, n * d)
    gate = h_pre - np.float32(eps)
    post = sigmoid(normed * alpha + array("bias", bias, FP32, len(phi)))[:, n : 2 * n]
    norms = array("normOut", norms, FP32, 40, b, s, n, n).reshape(40, -1, n, n)
    sums = array("sumOut", sums, FP32, 40, b, s, n).reshape(40, -1, n)
    dz = np.hstack(
        [
            np.einsum("tid,td->ti", streams, d_in) * gate * (1 - gate),
            by_token("gradHPost", d_post, n) * 2 * post * (1 - post),
            _undo_rounds(by_token("gradHRes", d_res, n * n).reshape(-1, n, n), norms, sums).flatten(1).numpy(),
        ]
    )
    d_product = dz * alpha * inv_rms
    dv = _hf32(d_product) @ _hf32(phi) - (d_product * normed).sum(1, keepdims=True) * inv_rms * v / (n * d)
    dx = dv.reshape(streams.shape) + h_pre[:, :, None] * d_in[:, None]
    d_alpha = np.add.reduceat((dz * normed).sum(0), [0, n, 2 * n])
    return tensor(dx.reshape(x.shape), x.dtype), tensor(_hf32(d_product).T @ v), tensor(d_alpha), tensor(dz.sum(0))


def _cann_write(x):
    values = _cann_streams(x, None)
    return values, *values.shape


def cann_post(*inputs):
    return post(*inputs, checked=_cann_write)


def cann_post_backward(*inputs):
    return post_backward(*inputs, checked=_cann_write)
