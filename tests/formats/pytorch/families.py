"""Calls of ATen operators, as Python expressions. `test_operators.program_of` defines the names."""

FAMILIES = {
    "arithmetic": """
        x + n; n + 2; n + 0.5; torch.add(x, n, alpha=2); torch.sub(n, n.flip(0), alpha=3); 1 - x
        n * n; n / 3; n // 3; n // -3; x // 0.1; n % 3; x % -0.7; torch.fmod(n, 3); 2 / x
        torch.div(n, 3, rounding_mode="trunc"); torch.div(x, 0.3, rounding_mode="trunc")
        x ** 2; x ** 3; x.abs() ** 0.5; x.abs() ** -0.5; x.abs() ** 1.7; 2 ** x; n ** 2; x ** -2
        (x > 0) + (n > 0); (x > 0) * (n > 0); n.to(torch.uint8) + 200; n.int() * x[0, 0, 0, 0]
        torch.max(x, n); torch.minimum(x, -x); torch.atan2(x, n); torch.hypot(x, x + 1)
        torch.logaddexp(x, x * 2); torch.addcmul(x, x, x, value=2); torch.addcdiv(x, x, x + 9)
        torch.lerp(x, x * 3, 0.3); x.clamp(-1, 0.5); x.clamp(min=n); n.clamp(max=1); n.clamp(0.5)
        x.clamp_min(0.1); x.clamp(1, -1); x.round(); x.round(decimals=1); n.round(); x.long()
        n > 0.5; n == x.round(); x != 0; (x > 0) > (n > 0); n <= 1; x.half() < 0.1; x.bool()
        n & 5; n | n.flip(1); n ^ 3; ~n; ~(x > 0); (x > 0) & (n > 0); n << 2; n >> 1
        torch.logical_xor(x, n); torch.logical_not(n); torch.where(x > 0, n, 0.5)
        torch.where(x > 0, 1, 0); x.masked_fill(n > 0, -math.inf); (x / n).isinf(); (n / n).isnan()
        (x / n).isfinite(); (x / n + n / n).nan_to_num(); (x / n).nan_to_num(1, 2, 3); n.sin()
    """,
    "functions": """
        x.abs(); x.cos(); x.erf(); x.erfc(); x.exp(); x.exp2(); x.expm1(); x.log(); x.log1p()
        x.log2(); x.log10(); -x; x.reciprocal(); x.rsqrt(); x.sigmoid(); x.sqrt(); x.tanh()
        x.ceil(); x.floor(); x.trunc(); x.frac(); (n / n).sign(); x.square(); x.deg2rad()
        x.asin(); x.acos(); x.atan(); x.sinh(); x.cosh(); x.asinh(); x.acosh(); x.atanh(); x.tan()
        x.relu(); F.relu6(x * 5); F.silu(x); F.selu(x); F.mish(x); F.hardswish(x * 3)
        F.hardsigmoid(x * 3); F.logsigmoid(x); F.gelu(x); F.gelu(x, approximate="tanh")
        F.leaky_relu(x, 0.2); F.prelu(x, x[0, :, 0, 0]); F.prelu(x, x[0, :1, 0, 0]); F.elu(x, 2)
        F.celu(x, 2); F.softplus(x, 2, 1); F.threshold(x, 0.5, 7); F.hardshrink(x); F.softshrink(x)
        F.hardtanh(x); F.glu(x, 1); F.softsign(x); x.logit(0.1); F.dropout(x, 0.5, False)
    """,
    "shapes": """
        x.view(8, -1); x.flatten(1, 2); x.unflatten(1, (2, -1)); x[:1].squeeze(); x.squeeze(1)
        x[:1, :1].squeeze((0, 1)); x.unsqueeze(-2); x.permute(3, 0, -2, 1); x.transpose(1, -1)
        x[0, 0].t(); x.mT; x.movedim((0, 3), (2, 1)); x[:, :1].expand(3, -1, 5, -1, -1)
        x[..., -5:100:2]; x[:, 3:1]; x[:, -1]; x.narrow(2, -3, 2); x.split(4, 3); x.chunk(3, 3)
        x.split([1, 3], 1); x.tensor_split(3, -1); x.tensor_split([1, 5], 2); x.unbind(0)
        x.diagonal(1, 2, 3); x.diagonal(-2, 3, 1); x.unfold(2, 3, 2)
        x.as_strided((3, 4), (5, 2), 1)
        torch.cat([x, n], 2); torch.cat([x, torch.empty(0)], 1); torch.stack([x, n], -2)
        torch.hstack([x, x]); torch.vstack([x[0, 0, 0]] * 2); x.repeat(2, 1, 2, 1, 1); x.tile(2)
        x.repeat_interleave(2, 1); x.repeat_interleave(2); x.flip(1, -1); x.roll((1, -9), (1, 3))
        x.roll(5); F.pad(x, (1, -2, 0, 3), value=2); F.pad(x, (1, 2, 3, 0), "reflect")
        F.pad(x[0], (1, 2), "replicate"); F.pad(x, (1, 2, 3, 0), "circular"); F.pixel_shuffle(x, 2)
        F.pixel_unshuffle(x[0, ..., :6], 3); F.channel_shuffle(x, 2); x.tril(1); (x > 0).triu(-1)
        x.diag_embed(1, 1, 3); x[0, 0].diag(); x[0, 0, 0].diag(-1); x.type_as(n); x.double()
        torch.meshgrid(x[0, 0, 0], x[0, 0, :, 0], indexing="xy"); torch.broadcast_tensors(x, n[0])
        x.slice_scatter(x[:, :2] * 2, 1, 0, 4, 2); x.select_scatter(x[:, 0] * 2, 1, -1)
        torch.zeros(2, 3); torch.full((2,), 2.7, dtype=torch.int32); x.new_ones(3); torch.eye(2, 3)
        torch.full_like(n, 3); torch.arange(5); torch.arange(9, 1, -3); torch.arange(0, 1, 0.3)
        torch.linspace(-1, 2, 7); torch.linspace(3, 4, 1); torch.tensor([1.5, 2]) * x[0, 0, 0, 0]
    """,
    "indexing": """
        x[:, n[0, 0] % 8 - 4]; x[:, n[0, 0] % 4, n[0, 0, 0] % 12 - 6]
        x[n[0, 0] % 2, :, n[1, 1] % 6]
        x[:, torch.tensor([True, False, True, True])]; x.index_select(2, n[0, 0, 0] % 6)
        x.gather(2, n[:, :2] % 6); x.take_along_dim(n[:1] % 7, -1); F.embedding(n % 6, x[0, 0])
        x.scatter(3, n.argsort(dim=3, stable=True)[..., :3], x * 2); x.scatter(1, n % 4, 2.0)
        x.scatter_add(2, n % 6, x); x.scatter_reduce(2, n % 6, x + 1, "amax", include_self=False)
        x.scatter_reduce(2, n % 6, x, "sum", include_self=False); x.index_fill(1, n[0, 0, 0] % 4, 2)
        x.index_add(2, n[0, 0, 0, :6] % 6, x, alpha=2)
        x.index_copy(1, torch.tensor([3, 0]), x[:, :2])
        x.index_put((n[0, 0] % 2, n[0, 1] % 8 - 4), x[0, 0], True); x.index_put((n > 0,), x.sum())
        x.masked_scatter(n > 0, x * 2); F.one_hot(n % 5, 5); torch.bucketize(n, torch.arange(3))
        torch.bucketize(n, torch.arange(3), right=True); torch.searchsorted(x.sort()[0], x * 2)
    """,
    "reductions": """
        x.sum(); n.int().sum((1, -1), True); (x > 0).sum(1); x.mean((2, 3)); x.prod(1); x.max()
        x.amin((0, 2)); x.max(2); n.min(-1, True); x.argmax(); n.argmin(1, True); (x > 2).any()
        (x > -1).all(1); n.any((0, 1), True); n.count_nonzero(1); x.logsumexp(1); x.var(); x.std(1)
        x.var((1, 2), unbiased=False, keepdim=True); torch.std_mean(x, 3, correction=2)
        x.norm(); x.norm(1, 2); torch.linalg.vector_norm(x, math.inf, 1); F.normalize(x, 3.0)
        torch.linalg.norm(x, dim=-1); x.softmax(1); x.log_softmax(-1); x.cumsum(2); x.cumprod(1)
        (x > 0).cumsum(-1); x.diff(2); n.diff(dim=1, prepend=n[:, :1]); x.topk(3); x.sort(1, True)
        n.sort(dim=2, descending=True, stable=True); x.topk(2, 1, False); x.sum().softmax(0)
    """,
    "products": """
        x @ x.mT; x @ w[0, 0, 0]; x[0, 0].mm(x[0, 1].t()); x[0].bmm(x[1].mT); x[0, 0].mv(x[0, 0, 0])
        F.linear(x, w[0, 0], w[0, 0, :, 0]); F.linear(x, x[0, 0])
        torch.outer(x[0, 0, 0], n[0, 0, 0])
        torch.addmm(w[0, 0, :, 0], x[0, 0], w[0, 0].t(), beta=2, alpha=3); torch.cdist(x, x + 1)
        torch.baddbmm(x[0, ..., :6], x[0], x[1].mT, beta=0.5); torch.einsum("bhqd,bhkd->bqk", x, x)
        torch.tensordot(x, w, ([3, 1], [3, 1])); F.cosine_similarity(x, w[:1]); sdpa(x, x, x)
        sdpa(x[:, :, :4], x, x, is_causal=True, scale=0.3); sdpa(x, x, x, n[:, :1, :, :6] > 2)
        sdpa(x, x, x, x[0, 0, :, :6]); sdpa(x, x[:, :2], x[:, 2:], enable_gqa=True)
        sdpa(x[0], x[1], x[1]); sdpa(x[0, 0], x[1, 0], x[1, 1]); sdpa(x[None], w[None, :2], x[None])
        F.batch_norm(x, w[:, 0, 0, 0], w[:, 1, 0, 0].abs()); F.instance_norm(x, bias=w[:, 0, 0, 0])
        F.batch_norm(x, None, None, w[:, 0, 0, 0], training=True); F.layer_norm(x, (6, 7), eps=0.1)
        F.layer_norm(x, (7,), w[0, 0, 0], w[0, 0, 1]); F.group_norm(x, 2, w[:, 0, 0, 0])
        F.rms_norm(x, (7,), w[0, 0, 0]); torch._weight_norm(x, w[:1, :1, :, :1], 2)
        F.local_response_norm(x, 2, 1.0); F.bilinear(x, x[..., :6], w[0].mT)
    """,
    "complex": """
        real(z * z.flip(1)); real(2 * z + x - z / 3); real(z / (z + 5)); real(x * z.conj()); z.abs()
        z.angle(); z.real; z.imag; real(z.exp()); real(torch.polar(x, x + 1)); real(z.sum(1))
        real(torch.view_as_complex(x[..., :6].reshape(2, -1, 2)) * z[:, 0, 0, :1]); real(z[:, 1:3])
        real(torch.cat([z, z], 2).transpose(0, 1)); real(x.to(torch.complex64)); real(fft.fft(x))
        real(fft.ifft(z, 8, 1, "ortho")); real(fft.rfft(x, 6, norm="forward")); fft.irfft(z, 9)
        fft.irfft2(fft.rfft2(x, norm="ortho") * 2, (6, 7), norm="ortho"); real(fft.fftn(x[0]))
        z.clone().mul_(z).imag.add_(1); torch.hann_window(8); torch.blackman_window(5)
        torch.hamming_window(5, False); real(x.flatten(1).stft(16, 4, return_complex=True))
        real(x.flatten().stft(10, 3, 7, torch.hann_window(7), False, "reflect", True, None, True))
    """,
    "windows": """
        F.conv2d(x, k, w[:, 0, 0, 0], (2, 1), (1, 2))
        F.conv2d(x[0], k[:, :2], groups=2, dilation=2)
        F.conv2d(x, k, padding="same"); F.conv1d(x[:, :, 0], k[:, :, 0], stride=2, padding=1)
        F.conv3d(x[:, None], k[:, None], padding=1); F.conv_transpose1d(x[:, :, 0], k[:, :, 0])
        F.conv_transpose2d(x, k, None, 2, 1, (1, 0), 2, (1, 2)); F.max_pool2d(x, 2)
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True); F.max_pool2d(x, 2, 1, 0, 2, return_indices=True)
        F.max_pool1d(x[0], 3); F.max_pool3d(x, 2); F.avg_pool2d(x, 3, 2, 1); F.avg_pool1d(x[0], 2)
        F.avg_pool2d(x, 3, 2, 1, True, False); F.avg_pool2d(x, 3, 2, 1, True, True)
        F.avg_pool2d(x, 2, divisor_override=3); F.adaptive_avg_pool2d(x, 1); F.avg_pool3d(x, 2)
        F.adaptive_avg_pool2d(x, (3, 7)); F.adaptive_avg_pool2d(x, (4, 3))
        F.adaptive_max_pool2d(x, (4, 3)); F.adaptive_max_pool1d(x[0], 1)
        F.unfold(x, (2, 3), 2, 1, 2)
        F.max_unpool2d(*F.max_pool2d(x[..., :6], 2, return_indices=True), 2)
        F.fold(x.flatten(2)[..., :12], (4, 5), 2); resize(x, scale_factor=2); resize(x, (74, 46))
        resize(x, scale_factor=1.3); resize(x, (4, 9), mode="nearest-exact"); resize(x[0], 3)
        resize(x, (9, 1), mode="bilinear"); resize(x, scale_factor=1.5, mode="bilinear")
        resize(x, (4, 9), mode="bilinear", align_corners=True); resize(x[0], 11, mode="linear")
        resize(x, (9, 4), mode="bicubic"); resize(x, (3, 9), mode="bicubic", antialias=True)
        resize(x, (3, 2), mode="bilinear", antialias=True); resize(x[None], 5, mode="trilinear")
        F.grid_sample(x, x[..., :2], align_corners=False)
        F.grid_sample(x, x[..., :2], "bicubic", "reflection", True)
        F.affine_grid(x[:, 0, :2, :3], (2, 1, 3, 4), False)
    """,
}


def expressions_of(family):
    return [x.strip() for x in FAMILIES[family].replace("\n", ";").split(";") if x.strip()]
