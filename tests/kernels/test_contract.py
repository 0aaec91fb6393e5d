"""One contract for every kernel: its derivative covariances equal those of an mpmath formula."""

import gpytorch
import mpmath as mp
import numpy as np
import pytest
import torch
from gpytorch import kernels as gk
from kernels.cases import given

from probode.kernels import DerivativeKernel, IntegratedOUKernel, IntegratedWienerKernel
from probode.kernels.translate import covariance


class OwnCauchy(gk.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (
            1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **params)
        )


class OwnMatern(gk.MaternKernel):
    def forward(self, x1, x2, diag=False, **params):
        r = 3**0.5 * (x1 - x2.T).abs() / self.lengthscale
        k = (1 + r) * torch.exp(-r)
        return k.diagonal() if diag else k


class OwnWarped(gk.Kernel):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x1, x2, **params):
        return self.inner.forward(x1 + x1**3 / 9, x2 + x2**3 / 9, **params)


class OwnBrownian(gk.Kernel):
    def forward(self, x1, x2, **params):
        return torch.minimum(x1, x2.T)


def rbf(s, t):
    return mp.exp(-((s - t) ** 2) / (2 * 0.7**2))


def matern32(s, t):
    r = mp.sqrt(3) * abs(s - t) / 0.7
    return (1 + r) * mp.exp(-r)


def matern52(s, t):
    r = mp.sqrt(5) * abs(s - t) / 0.7
    return (1 + r + r**2 / 3) * mp.exp(-r)


def periodic(s, t):
    return mp.exp(-2 * mp.sin(mp.pi * (s - t) / 1.3) ** 2 / 0.7)


def mixture(s, t):
    peaks = [(0.4, 0.3, 0.2), (1.1, 0.9, 0.1)]
    return sum(
        w * mp.exp(-2 * (mp.pi * v * (s - t)) ** 2) * mp.cos(2 * mp.pi * m * (s - t)) for w, m, v in peaks
    )


def wiener(s, t):
    early, lag = min(abs(s), abs(t)) * (s * t > 0), abs(s - t)
    return 1 + s * t + (s * t) ** 2 / 4 + early**5 / 20 + lag * early**4 / 8 + lag**2 * early**3 / 12


def integrated_ou(theta):
    def k(s, t):
        a, b, th = abs(s), abs(t), mp.mpf(theta)
        initial = 1 + mp.sign(s * t) * mp.expm1(-th * a) * mp.expm1(-th * b) / th**2
        ends = 2 * mp.exp(-th * a) + 2 * mp.exp(-th * b) - mp.exp(-th * abs(a - b)) - mp.exp(-th * (a + b))
        return initial + (s * t > 0) * (2 * th * min(a, b) - 2 + ends) / (2 * th**3)

    return k


RBF = given(gk.RBFKernel(), lengthscale=0.7)
MATERN = given(gk.MaternKernel(2.5), lengthscale=0.7)
PERIODIC = given(gk.PeriodicKernel(), lengthscale=0.7, period_length=1.3)
POLYNOMIAL = given(gk.PolynomialKernel(3), offset=0.5)
OWN = given(OwnCauchy(), lengthscale=0.7)
KERNELS = {
    "rbf": (RBF, rbf),
    "matern32": (given(gk.MaternKernel(1.5), lengthscale=0.7), matern32),
    "matern52": (MATERN, matern52),
    "rq": (given(gk.RQKernel(), lengthscale=0.7, alpha=1.5), lambda s, t: (1 + (s - t) ** 2 / 1.47) ** -1.5),
    "periodic": (PERIODIC, periodic),
    "cosine": (given(gk.CosineKernel(), period_length=1.3), lambda s, t: mp.cos(mp.pi * (s - t) / 1.3)),
    "polynomial": (POLYNOMIAL, lambda s, t: (s * t + 0.5) ** 3),
    "affine": (
        given(gk.LinearKernel(), variance=2.0) + given(gk.ConstantKernel(), constant=3.0),
        lambda s, t: 2 * s * t + 3,
    ),
    "mixture": (
        given(
            gk.SpectralMixtureKernel(2),
            mixture_weights=[0.4, 1.1],
            mixture_means=[[[0.3]], [[0.9]]],
            mixture_scales=[[[0.2]], [[0.1]]],
        ),
        mixture,
    ),
    "wiener": (IntegratedWienerKernel(2, origin=-0.25), lambda s, t: wiener(s + 0.25, t + 0.25)),
    "ou": (given(IntegratedOUKernel(), rate=-1.5), integrated_ou(1.5)),
    "slow ou": (given(IntegratedOUKernel(), rate=-1e-6), integrated_ou(1e-6)),
    "scaled sum": (
        given(gk.ScaleKernel(RBF + MATERN), outputscale=2.5),
        lambda s, t: 2.5 * (rbf(s, t) + matern52(s, t)),
    ),
    "product": (
        PERIODIC * POLYNOMIAL * MATERN,
        lambda s, t: periodic(s, t) * (s * t + 0.5) ** 3 * matern52(s, t),
    ),
    "own": (OWN * RBF, lambda s, t: rbf(s, t) / (1 + (s - t) ** 2 / 0.49)),
    "own with abs": (given(OwnMatern(), lengthscale=0.7), matern32),
    "own around matern": (OwnWarped(MATERN), lambda s, t: matern52(s + s**3 / 9, t + t**3 / 9)),
    "own around periodic": (OwnWarped(PERIODIC), lambda s, t: periodic(s + s**3 / 9, t + t**3 / 9)),
}
TIMES = np.array([-0.8, -0.3, 0.0, 0.6, 0.6 + 1e-12, 0.6 + 1e-9, 0.6 + 1e-6, 2.1])
ROWS = torch.tensor([[t, order] for order in (0, 1) for t in TIMES], dtype=torch.float64)


def exact(formula, s, i, t, j):
    with mp.workdps(90):
        return float(mp.diff(formula, (mp.mpf(s), mp.mpf(t)), (int(i), int(j)), h=mp.mpf("1e-20")))


@pytest.mark.parametrize("name", KERNELS)
def test_contract(name):
    base, formula = KERNELS[name]
    kernel = DerivativeKernel(base)
    rows = ROWS.tolist()
    truth = np.triu(
        [
            [exact(formula, *a, *b) if a_at <= b_at else 0 for b_at, b in enumerate(rows)]
            for a_at, a in enumerate(rows)
        ]
    )
    truth += np.triu(truth, 1).T

    def check(matrix, expected):
        np.testing.assert_allclose(torch.as_tensor(matrix).detach(), expected, atol=1e-10 * abs(truth).max())

    check(kernel(ROWS).to_dense(), truth)
    check(kernel(ROWS[5:], ROWS[:11]).to_dense(), truth[5:, :11])
    check(kernel(ROWS, diag=True), truth.diagonal())
    check(kernel(ROWS.expand(2, -1, -1)).to_dense()[1], truth)
    check(kernel(ROWS[:4, :1]).to_dense(), truth[:4, :4])
    k = covariance(base, np)(TIMES[:, None], TIMES)
    check(np.block([[k.value_value, k.value_slope], [k.slope_value, k.slope_slope]]), truth)

    for parameter in kernel.parameters():
        (gradient,) = torch.autograd.grad(kernel(ROWS).to_dense().sum(), parameter)
        original, sums = parameter.data, []
        for shift in (1e-5, -1e-5):
            parameter.data = original + shift
            sums.append(kernel(ROWS).to_dense().sum().item())
        parameter.data = original
        assert gradient.sum().item() == pytest.approx((sums[0] - sums[1]) / 2e-5, rel=1e-5, abs=1e-6)


def test_a_long_diagonal_of_ones_own_kernel_does_not_form_the_matrix():
    s = np.linspace(0, 5, 6000).reshape(3, -1)  # the matrices would take gigabytes
    found = covariance(OWN, np)(s, s[0])
    for row, column in [(0, 0), (1, 77), (2, 1999)]:
        expected = covariance(OWN, np)(s[row, column], s[0, column])
        np.testing.assert_allclose(np.array(found)[:, row, column], expected, atol=1e-9)


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        exact_data = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
        super().__init__(x, y, exact_data.initialize(noise=1e-10))
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def predict(kernel, x, y, at):
    x, y, at = (torch.tensor(np.array(values), dtype=torch.float64) for values in (x, y, at))
    return Model(x, y, DerivativeKernel(kernel)).double().eval()(at).mean.detach()


def test_exact_gp_integrates_slopes():
    t = np.linspace(0, 3, 13)
    x, y = [(0, 0), *((s, 1) for s in t)], [0, *np.cos(t)]
    mean = predict(given(gk.RBFKernel(), lengthscale=1.5), x, y, [(2.2, 0), (2.2, 1)])
    np.testing.assert_allclose(mean, [np.sin(2.2), np.cos(2.2)], atol=1e-5)


def test_ou_kernel_interpolates_values():
    mean = predict(given(gk.MaternKernel(0.5), lengthscale=1.0), [(0, 0), (1, 0)], [1, 3], [(0.5, 0), (2, 0)])
    np.testing.assert_allclose(mean, [1.77363777, 1.10363832], atol=1e-8)


def test_integrated_ou_kernel_takes_an_exponential_euler_step():
    kernel = given(IntegratedOUKernel(), rate=-1.0)
    assert predict(kernel, [(0, 0), (0, 1)], [-1, 1], [(0.25, 0)]).item() == pytest.approx(-0.7788007831)


@pytest.mark.parametrize(
    "rough",
    [gk.MaternKernel(0.5), RBF * gk.MaternKernel(0.5), OwnWarped(gk.MaternKernel(0.5)), OwnBrownian()],
)
def test_kernels_without_a_derivative_refuse_slopes(rough):
    with pytest.raises(ValueError, match="no derivative"):
        DerivativeKernel(rough)(ROWS).to_dense()


def test_product_of_derivative_kernels_obeys_the_product_rule():
    product = DerivativeKernel(RBF) * DerivativeKernel(PERIODIC)
    torch.testing.assert_close(product(ROWS).to_dense(), DerivativeKernel(RBF * PERIODIC)(ROWS).to_dense())


def test_batch_of_hyperparameters():
    batch = given(gk.RBFKernel(batch_shape=torch.Size([2])), lengthscale=[[[2.0]], [[0.7]]])
    torch.testing.assert_close(
        DerivativeKernel(batch)(ROWS).to_dense()[1], DerivativeKernel(RBF)(ROWS).to_dense()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DerivativeKernel(RBF)(torch.tensor([[0.0, 2.0]])).to_dense(), "for a slope"),
        (lambda: DerivativeKernel(gk.RBFKernel(ard_num_dims=2))(ROWS).to_dense(), "time alone"),
        (lambda: IntegratedWienerKernel(0), "`order`"),
        (lambda: IntegratedOUKernel(rate=1.0), "`rate`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
