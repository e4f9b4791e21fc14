"""One-line programs that must give in `opweave.numpy` what they give in NumPy, by family.

`m` is 4 x 5, `s` is 4 x 4, `t` is 2 x 3 x 4, `v` and `w` have 5 elements, `f` is a float32 vector,
`z` is complex, `k` holds integers, `u` bytes, `b` booleans, and `g` has a NaN.
"""

EXPRESSIONS = {
    "arithmetic": """
        m - m.mean() ; m + v ; v[:, None] * w ; 2 - f ; f * 0.1 ; f * v ; k / 2 ; k // 3 ; k % -3
        u + 100 ; u * 1.5 ; u + k ; b + b ; b * 2 ; -k ; ~b ; abs(z) ; z * 1j ; f * 1j ; z / v
        k ** 2 ; 2 ** k.clip(0) ; v ** 3 ; abs(v) ** 0.5 ; 2.0 ** v ; z ** 2 ; k << 2 ; k & 5
        u < 300 ; u == -1 ; k >= u ; (v > 0) & (w < 1) ; f == 0.1 ; divmod(v, 0.3) ; k * f
        np.maximum(v, 0) ; np.fmax(g, v) ; np.hypot(v, w) ; np.arctan2(v, w) ; np.copysign(v, w)
        np.logaddexp(v * 500, w) ; np.logaddexp2(v, w) ; np.nextafter(f, 0) ; np.heaviside(k, 0.5)
        np.sqrt(u) ; np.sqrt(k * k) ; np.exp(z) ; np.log1p(abs(f)) ; np.sinc(k / 2) ; np.sign(k)
        np.round(v, 2) ; np.round(k * 7, -1) ; np.floor(k) ; np.clip(m, -0.5, w) ; np.modf(v * 3)
        np.where(b, v, 0) ; np.where(k, 1, 0.5) ; np.isclose(v, v + 1e-7 * k) ; np.nan_to_num(g)
        np.angle(z) ; z.conj() ; z.imag ; np.signbit(-0.0 * v) ; np.ldexp(v, k) ; np.deg2rad(k)
        np.select([v > 0.5, v > 0], [v, w], -1) ; v.astype(np.int32) ; np.reciprocal(f) ; np.cbrt(v)
    """,
    "creation": """
        np.zeros((2, 3)) ; np.ones(3, np.int8) ; np.full((2, 2), 7) ; np.full_like(k, 2.7)
        np.arange(5) ; np.arange(1, 2, 0.25) ; np.arange(9, 0, -4, np.uint8) ; np.arange(3, 1)
        np.linspace(0, 1, 7) ; np.linspace(v, w, 3, endpoint=False, axis=1) ; np.linspace(2, 3, 1)
        np.logspace(0, 2, 3) ; np.geomspace(1, 1000, 4) ; np.eye(3, 4, 1) ; np.identity(2, int)
        np.tri(3, k=-1) ; np.tril(m, 1) ; np.triu(t) ; np.diag(v, -1) ; np.diag(m, 2) ; np.diag(k)
        np.meshgrid(v, k[:2]) ; np.meshgrid(v, w, indexing="ij") ; np.indices((2, 3))
        np.array([v[0], 1.0, w[1]]) ; np.array([[v[0], 0], [0, v[1]]]) ; np.asarray([1, 2], "f4")
        np.array([v, w]) ; np.vander(v, 3) ; np.hanning(6) ; np.blackman(5) ; np.array(3, ndmin=2)
    """,
    "shapes": """
        t.T ; t.mT ; t.transpose(1, 0, 2) ; m.reshape(-1, 2) ; m.reshape((5, 4), order="F")
        m.ravel() ; m.T.flatten() ; np.moveaxis(t, 0, -1) ; t.swapaxes(0, 2) ; np.flip(t, (0, 2))
        np.expand_dims(m, (0, -1)) ; m[None, :, None].squeeze() ; np.rot90(m) ; np.rot90(t, 3)
        np.broadcast_to(v[:, None], (2, 5, 3)) ; np.atleast_2d(v) ; np.atleast_3d(m)
        np.concatenate([v, k, f]) ; np.concatenate([m, s], 1) ; np.concatenate([m, t], None)
        np.stack([v, w, v], -1) ; np.vstack([m, v]) ; np.hstack([v, 1]) ; np.dstack([m, m])
        np.column_stack([v, m.T]) ; np.block([[s, m], [m.T, np.eye(5)]]) ; np.append(v, [1, 2])
        np.split(m, 2) ; np.array_split(v, 3) ; np.split(m, [1, 4], 1) ; np.unstack(t, axis=1)
        np.tile(v, (2, 2)) ; np.repeat(m, 2, 0) ; np.repeat(v, [1, 0, 2, 1, 3]) ; np.roll(m, 7)
        np.roll(m, (1, -2), (0, 1)) ; np.insert(v, 2, 9) ; np.insert(m, [1, 3], 0, 1)
        np.delete(m, [0, -1], 1) ; np.apply_along_axis(np.cumsum, 0, m) ; np.pad(m, 1)
        np.pad(m, ((1, 0), (2, 3)), constant_values=(7, 8)) ; np.pad(m, 2, "edge")
        np.pad(m, (2, 3), "reflect") ; np.pad(v, 11, "reflect") ; np.pad(v, 7, "symmetric")
        np.pad(m, 3, "wrap") ; np.pad(v, 12, "wrap") ; np.pad(m, 2, "linear_ramp", end_values=1)
        np.pad(m, 1, "maximum") ; np.pad(k, 2, "mean", stat_length=3) ; np.pad(m, 1, "median")
    """,
    "indexing": """
        m[1] ; m[-1, 2] ; m[1:, ::2] ; m[::-1, 3:0:-2] ; t[..., None, 1] ; m[9:] ; v[-9:2]
        m[:, 4:1] ; m[[2, 0]] ; m[:, k % 5] ; m[[0, 1], [2, -1]] ; t[0, :, [1, 2]]
        t[:, [0, 1], [1, 2]] ; t[[[0], [1]], :, [1, 2, 3]] ; m[1:, [0, 0]] ; v[b] ; m[m > 0]
        m[:, b] ; t[t[..., 0] > 0] ; v[k[0] % 5] ; m[:, v.argmax()] ; v[True] ; m[[]]
        m[np.ix_([0, 2], [1, 3])] ; np.take(m, [[0, 7]]) ; np.take(v, k * 3, mode="wrap")
        np.take_along_axis(m, m.argsort(), 1) ; np.nonzero(m > 0) ; np.where(b) ; np.argwhere(m > 1)
        np.compress(b, m, 1) ; m.diagonal(-1) ; np.diagonal(t, 1, 2, 0) ; np.triu_indices(4, 1)
        np.unravel_index(m.argmax(), m.shape) ; np.ravel_multi_index(([1, 2], [3, 4]), (4, 5))
        np.choose(k % 2, [v, w]) ; list(s) ; assign(m, (1, 2), 9)
        assign(m, np.s_[1:3, ::-2], v[:3]) ; assign(m, m > 0, 0) ; assign(v, [0, 0, 3], [1, 2, 3])
        assign(v, b, w[b]) ; assign(k, 0, 2.7) ; assign(t, np.s_[[0, 1], :, [1, 2]], m[:2, :3])
        assign(m, np.s_[1:, [0, 2]], -1) ; assign(m, k[0] % 4, v) ; assign(m, np.s_[:, b], 1)
        assign(m, ..., v) ; assign(z, 1, 1j)
    """,
    "reductions": """
        m.sum() ; m.sum(0) ; t.sum((0, 2), keepdims=True) ; b.sum() ; u.sum() ; k.prod() ; z.prod()
        m.max() ; t.min(1) ; np.ptp(m, 1) ; k.mean() ; f.mean() ; z.mean() ; m.std() ; z.var()
        m.var(0, ddof=1) ; m.argmax() ; t.argmin(1) ; b.any() ; (m > -1).all(1) ; g.max()
        m[:0].sum(0) ; np.sum(v, where=b) ; np.max(v, initial=0, where=b)
        np.count_nonzero(m > 0, axis=0) ; m.cumsum() ; m.cumprod(0) ; b.cumsum()
        np.cumulative_sum(v, include_initial=True) ; np.median(m) ; np.median(t, (0, 2))
        np.median(g) ; np.quantile(m, [0.1, 0.9], 1) ; np.percentile(k, 30, method="nearest")
        np.average(m, 1, abs(v)) ; np.cov(m) ; np.cov(v, w) ; np.corrcoef(m) ; np.nansum(g)
        np.nanmean(g) ; np.nanstd(g) ; np.nanmax(g) ; np.nanmedian(g) ; np.nanargmin(g)
        np.bincount(k % 4) ; np.bincount(u % 3, v, 6) ; np.histogram(m, 4)
        np.histogram(m, [-1, 0, 2], density=True) ; np.trace(m, 1) ; np.array_equal(v, v + 0)
    """,
    "sorting": """
        np.sort(m) ; np.sort(m, None) ; np.argsort(m, 0) ; np.sort(g) ; np.sort(z)
        np.lexsort((v, b)) ; np.searchsorted(np.sort(v), m)
        np.searchsorted([1, 2, 2, 3], k, "right") ; np.digitize(v, [-1, 0, 1])
        np.digitize(v, [1, 0]) ; np.isin(k, [3, -2, 8]) ; np.unique(k % 3)
        np.unique(k % 3, True, True, True) ; np.unique(np.sign(m[:, :2]), axis=0) ; np.union1d(k, u)
        np.intersect1d(k, [3, 1]) ; np.setdiff1d(k, [3])
    """,
    "products": """
        m @ v ; v @ w ; v[:4] @ m ; t @ s ; m.dot(m.T) ; np.dot(t, t.mT) ; k @ k ; b @ b ; z @ z
        np.vdot(z, z) ; np.inner(m, m) ; np.outer(v, k) ; np.kron(s[:2], m[:2]) ; np.vecdot(m, v)
        np.tensordot(t, s, 1) ; np.tensordot(t, t, ([0, 2], [0, 2])) ; np.cross(t[..., :3], v[:3])
        np.einsum("ii", s) ; np.einsum("...i,ij,j->...", t, m, v) ; np.einsum("ij,kj", m, m[:1])
    """,
    "signals": """
        np.diff(m) ; np.diff(m, 2, 0) ; np.diff(k, prepend=0) ; np.gradient(m) ; np.gradient(v, 0.1)
        np.gradient(v, np.cumsum(abs(w)), edge_order=2) ; np.trapezoid(m, v) ; np.unwrap(v * 9)
        np.interp(m, np.sort(v), w) ; np.interp(v * 3, [0, 1], [2, 4], -1, 9)
        np.interp(m * 9, v, w, period=4) ; np.convolve(v, w[:3]) ; np.convolve(k[:2], k, "same")
        np.convolve(z, v[:2], "valid") ; np.correlate(v[:2], z, "same")
        np.correlate(v, w[:4], "same") ; np.polyval(v, m) ; np.fft.fft(z)
        np.fft.ifft(m, 8, 0, "ortho") ; np.fft.rfft(f) ; np.fft.irfft(z) ; np.fft.fft2(m)
        np.fft.irfftn(np.fft.rfftn(t)) ; np.fft.hfft(z) ; np.fft.fftshift(m)
        np.fft.fftfreq(5, 0.1)
    """,
    "linalg": """
        np.linalg.norm(m) ; np.linalg.norm(m, 1) ; np.linalg.norm(m, np.inf, 1)
        np.linalg.norm(z, 3) ; np.linalg.solve(s, m) ; np.linalg.solve(s, t.mT) ; np.linalg.inv(s)
        np.linalg.det(s) ; np.linalg.slogdet(s) ; np.linalg.cholesky(m @ m.T)
        np.linalg.cholesky(m @ m.T, upper=True) ; np.linalg.qr(m.T) ; np.linalg.eigvalsh(s, "U")
        abs(np.linalg.eigh(s)[1]) ; np.linalg.matrix_power(s, -3)
        np.linalg.multi_dot([v, m.T, s, m]) ; np.linalg.svdvals(m) ; np.linalg.pinv(m)
        np.linalg.lstsq(m.T, v) ; np.linalg.matrix_rank(m.T @ m) ; np.linalg.cond(s)
    """,
}


def of_family(name):
    return [
        x.strip() for line in EXPRESSIONS[name].splitlines() for x in line.split(";") if x.strip()
    ]
