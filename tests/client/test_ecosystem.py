"""Libraries that are written for the Array API, on tensors that a server holds."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from einops import array_api as einops

import opwire


def estimator_results(asarray):
    import sklearn  # noqa: PLC0415  (only the worker needs it)
    from sklearn import datasets, decomposition, discriminant_analysis, linear_model  # noqa: PLC0415

    features, labels = datasets.load_wine(return_X_y=True)
    x, y = asarray(features), asarray(labels)
    with sklearn.config_context(array_api_dispatch=asarray is opwire.asarray):
        pca = decomposition.PCA(3, svd_solver="full").fit(x)
        lda = discriminant_analysis.LinearDiscriminantAnalysis().fit(x, y)
        ridge = linear_model.Ridge(solver="svd").fit(x, asarray(labels * 1.0))
        return {
            "pca": [pca.components_, pca.explained_variance_, pca.transform(x)],
            "lda": [lda.coef_, lda.predict_proba(x), lda.predict(x)],
            "ridge": [ridge.coef_, ridge.predict(x)],
        }


def results_on_server(url, token):
    with opwire.connect(url, token) as context:
        results = estimator_results(opwire.asarray)
        assert all(x.device is context for tensors in results.values() for x in tensors)
        return {name: [x.numpy() for x in tensors] for name, tensors in results.items()}


def test_scikit_learn_estimators_agree_with_numpy(server, monkeypatch):
    # SciPy reads this as it loads, so the estimators run in a new process.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        got = worker.submit(results_on_server, server.url, server.token).result()
        expected = worker.submit(estimator_results, np.asarray).result()
    for name, arrays in expected.items():
        for result, array in zip(got[name], arrays, strict=True):
            np.testing.assert_allclose(result, array, 1e-8, 1e-10, err_msg=name, strict=True)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: einops.rearrange(x, "b (h two) w -> two b (w h)", two=2),
        lambda x: einops.rearrange([x, x], "n b h w -> b (n h) w"),
        lambda x: einops.reduce(x, "b (h two) w -> h b", "mean", two=2),
        lambda x: einops.reduce(x, "b h w -> w", "max"),
        lambda x: einops.repeat(x, "b h w -> b (h three) w", three=3),
        lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b *"), "b *")[1],
    ],
)
def test_einops_agrees_with_numpy(remote, operation):
    array = np.random.default_rng(0).standard_normal((2, 4, 3))
    result = operation(opwire.asarray(array))
    assert result.device is remote
    np.testing.assert_allclose(result.numpy(), operation(array), 1e-12, strict=True)
