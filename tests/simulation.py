"""The size of each test and the coverage of each interval, by seeded simulation.

Run it as ``python -m tests.simulation [REPLICATIONS]``. It prints a Markdown table.
"""

import math
import sys
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy import special
from tabulate import tabulate

from mlreg import Bernoulli, LinearML, Logit

#: The bootstrap runs in one replication of this many.
BOOTSTRAP_INTERVAL = 8


def is_covered(frame, true_value, row, prefix="conf"):
    interval = frame.loc[row]
    return interval[f"{prefix}_low"] <= true_value <= interval[f"{prefix}_high"]


def generate_rejections(result, hypothesis, prefix="", names=("Wald", "LR", "LM")):
    for name in names:
        test = getattr(result, f"{name.lower()}_test")(hypothesis)
        yield f"{prefix}{name} test, size", test.pvalue < 0.05


def simulate_logit(rng, use_bootstrap):
    """Logit, 300 rows"""
    data = pd.DataFrame(rng.normal(size=(300, 3)), columns=["x", "z", "u"])
    data["y"] = rng.random(300) < special.expit(-0.5 + data.x)
    result = Logit.from_formula("y ~ x + z + u", data).fit()
    yield from generate_rejections(result, "z, u")
    yield "Wald interval", is_covered(result.conf_int(), 1, "x")
    yield "Profile interval", is_covered(result.conf_int(method="profile"), 1, "x")
    ratio = result.delta_method("-Intercept / x").summary_frame()
    yield "Delta method, a ratio", is_covered(ratio, 0.5, ratio.index[0])
    mean = result.get_prediction({"x": [1], "z": [0], "u": [0]}).summary_frame()
    yield "Interval of a probability", is_covered(mean, special.expit(0.5), 0)


def simulate_proportion(rng, use_bootstrap):
    """Bernoulli, p = 0.2, 40 rows"""
    result = Bernoulli(rng.random(40) < 0.2).fit()
    for method in ("wilson", "exact", "profile", "wald"):
        interval = result.conf_int(method=method)
        yield f"{method.capitalize()} interval", is_covered(interval, 0.2, "p")


def simulate_normal(rng, use_bootstrap):
    """Linear, 30 rows, `small_sample`"""
    x = rng.normal(size=31)
    y = 1 + x + rng.normal(size=31)
    model = LinearML.from_formula("y ~ x", {"x": x[1:], "y": y[1:]})
    result = model.fit(small_sample=True)
    yield from generate_rejections(result, "x = 1")
    prediction = result.get_prediction({"x": x[:1]}).summary_frame()
    yield "Interval of a new observation", is_covered(prediction, y[0], 0, "pred")


def simulate_heteroskedastic(rng, use_bootstrap):
    """Linear, unequal variances, 300 rows"""
    x = rng.normal(size=300)
    y = 1 + x + rng.normal(size=300) * np.sqrt(0.5 + x**2)
    result = LinearML.from_formula("y ~ x", {"x": x, "y": y}).fit()
    for cov_type in ("nonrobust", "HC0", "HC3"):
        yield (
            f"{cov_type} interval",
            is_covered(result.with_cov(cov_type).conf_int(), 1, "x"),
        )
    yield from generate_rejections(
        result.with_cov("HC0"), "x = 1", "HC0 ", ("Wald", "LM")
    )
    if use_bootstrap:
        interval = result.with_cov("bootstrap", reps=199, seed=rng).conf_int()
        yield "Bootstrap interval", is_covered(interval, 1, "x")


def simulate_clustered(rng, use_bootstrap):
    """Logit, 60 clusters of 8"""
    group = np.repeat(np.arange(60), 8)
    x, shock = (rng.normal(size=60)[group] + rng.normal(size=480) for _ in range(2))
    # The errors are logistic in each row, and dependent within a cluster.
    y = special.ndtr(shock / math.sqrt(2)) < special.expit(0.5 * x)
    result = Logit.from_formula("y ~ x", {"x": x, "y": y, "group": group}).fit()
    robust = result.with_cov("cluster", groups="group")
    yield "nonrobust interval", is_covered(result.conf_int(), 0.5, "x")
    yield "Cluster interval", is_covered(robust.conf_int(), 0.5, "x")
    yield from generate_rejections(robust, "x = 0.5", "Cluster ", ("Wald", "LM"))
    if use_bootstrap:
        bootstrap = result.with_cov("bootstrap", groups="group", reps=199, seed=rng)
        yield "Cluster bootstrap interval", is_covered(bootstrap.conf_int(), 0.5, "x")


def run_replications(design, replication_count):
    rng, outcomes = np.random.default_rng(1), defaultdict(list)
    for i in range(replication_count):
        for name, outcome in design(rng, use_bootstrap=not i % BOOTSTRAP_INTERVAL):
            outcomes[name].append(outcome)
    for i, (name, values) in enumerate(outcomes.items()):
        rate = np.mean(values)
        error = math.sqrt(rate * (1 - rate) / len(values))
        yield "" if i else design.__doc__, name, 100 * rate, 100 * error


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1200
    designs = (
        simulate_logit,
        simulate_proportion,
        simulate_normal,
        simulate_heteroskedastic,
        simulate_clustered,
    )
    rows = [
        row for design in designs for row in run_replications(design, replication_count)
    ]
    headers = "Design", "Method", "%", "Simulation error"
    print(tabulate(rows, headers, "pipe", floatfmt=".1f"))
