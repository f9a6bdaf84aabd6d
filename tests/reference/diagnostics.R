# Diagnostics from R, or from textbook formulas, for tests/inference/test_diagnostics.py.
source("tests/reference/common.R")

mroz <- load_data("mroz")
mroz$w <- 1 + mroz$age %% 4 / 2
mroz$kids <- factor(pmin(mroz$kidsge6, 2))
esoph <- load_data("esoph")
esoph$age <- as.numeric(esoph$agegp)
quine <- load_data("quine")
row_indices <- c(1, 2, 17, 50, 88)

# Refit from the estimate, so that glm's weights are those at the maximum.
fit_glm_twice <- function(formula, family, data) {
  fit <- glm(formula, family, data, control = strict_control)
  do.call(glm, list(formula, family, data, control = strict_control, start = coef(fit)))
}

compute_influence <- function(fit) list(
  hat = hatvalues(fit)[row_indices], cooks_d = cooks.distance(fit)[row_indices],
  std_resid = rstandard(fit)[row_indices], dfbetas = unname(dfbetas(fit)[row_indices, ]),
  gvif = car::vif(fit)[, "GVIF"]
)

compute_hosmer_lemeshow <- function(y, p, g = 10) {
  group <- cut(p, unique(quantile(p, 0:g / g)), include.lowest = TRUE)
  observed <- rowsum(cbind(y, 1 - y), group)
  expected <- rowsum(cbind(p, 1 - p), group)
  c(sum((observed - expected)^2 / expected), nrow(observed) - 2)
}

compute_classification <- function(y, p) list(
  table = unclass(unname(table(y, p > 0.4))),
  auc = as.numeric(pROC::auc(y, p, direction = "<", levels = 0:1)),
  brier = mean((y - p)^2), hosmer_lemeshow = compute_hosmer_lemeshow(y, p)
)

diagnose_binary <- function(fit) {
  y <- fit$y
  eta <- predict(fit)
  X <- model.matrix(fit)
  # Davidson and MacKinnon's regression: the explained sum of squares is the LM test.
  root <- sqrt(fit$weights)
  compute_lm_statistic <- function(added) {
    sum(lm.fit(root * cbind(X, added), residuals(fit, "pearson"))$fitted.values^2)
  }
  link <- fit_glm_twice(y ~ eta + I(eta^2), family(fit), data.frame(y, eta))
  clustered <- sandwich::vcovCL(link, cluster = mroz$age, type = "HC0")
  # Wooldridge's robust form: the added columns' residuals, and their scores by cluster.
  added_residuals <- lm.fit(root * X, root * eta * X[, -1])$residuals
  scores <- rowsum(added_residuals * residuals(fit, "pearson"), mroz$age)
  G <- nrow(scores)
  c(compute_influence(fit), compute_classification(y, fitted(fit)), list(
    link = coef(summary(link))[3, 3]^2, link_clustered = coef(link)[3]^2 / clustered[3, 3],
    het = compute_lm_statistic(eta * X[, -1]), het_terms = compute_lm_statistic(eta * cbind(mroz$age, mroz$city)),
    het_clustered = sum(lm.fit(scores, rep(1, G))$fitted.values^2) * (G - 1) / G,
    normality = compute_lm_statistic(cbind(eta^2, eta^3))
  ))
}

participation <- inlf ~ nwifeinc + educ + exper + kids
hours <- hours ~ nwifeinc + educ + exper + kids
linear <- lm(hours, mroz)
weighted <- lm(hours, mroz, weights = w)
pearson <- residuals(weighted, "pearson")
trials <- fit_glm_twice(cbind(ncases, ncontrols) ~ age + alcgp, binomial, esoph)
trial_rows <- c(rep(1:88, esoph$ncases), rep(1:88, esoph$ncontrols))
poisson <- fit_glm_twice(Days ~ Eth + Age, "poisson", quine)
negbin <- MASS::glm.nb(Days ~ Eth + Age, quine, control = glm.control(1e-13, 200))

# The LM test of an ordered probit's scale, from the Jacobian of its probabilities.
ordered <- MASS::polr(kids ~ age + educ + factor(pmin(kidslt6, 2)), mroz, Hess = TRUE,
                      method = "probit", control = list(reltol = 1e-16, maxit = 1000))
X <- model.matrix(ordered)[, -1]
compute_probabilities <- function(b) {
  cumulative <- pnorm(outer(-drop(X %*% b[1:4]), b[5:6], "+") / drop(exp(X %*% b[7:10])))
  c(cbind(cumulative, 1) - cbind(0, cumulative))
}
params <- c(coef(ordered), ordered$zeta, rep(0, 4))
p <- compute_probabilities(params)
is_outcome <- c(outer(as.integer(mroz$kids), 1:3, "=="))
ordered_het <- lm.fit(numDeriv::jacobian(compute_probabilities, params) / sqrt(p), (is_outcome - p) / sqrt(p))

# The same for a Tobit's log sigma, with Amemiya's expected information.
tobit <- AER::tobit(hours, data = mroz,
                    control = survival::survreg.control(rel.tolerance = 1e-13))
X <- model.matrix(linear)
z <- drop(X %*% coef(tobit)) / tobit$scale
e <- mroz$hours / tobit$scale - z
mills <- dnorm(z) / pnorm(-z)
is_censored <- mroz$hours == 0
score <- c(ifelse(is_censored, -mills, e) %*% X, ifelse(is_censored, mills * z, e^2 - 1) %*% X)
compute_gram <- function(w) crossprod(X, w * X)
mixed <- compute_gram(dnorm(z) * (z^2 + 1 - z * mills))
information <- rbind(
  cbind(compute_gram(pnorm(z) - dnorm(z) * (z - mills)), mixed),
  cbind(mixed, compute_gram(2 * pnorm(z) - dnorm(z) * z * (z^2 + 1 - z * mills)))
)

write_reference(list(
  logit = diagnose_binary(fit_glm_twice(participation, binomial, mroz)),
  probit = diagnose_binary(fit_glm_twice(participation, binomial("probit"), mroz)),
  linear = c(compute_influence(linear), list(
    link = coef(summary(lm(mroz$hours ~ poly(fitted(linear), 2))))[3, 3]^2,
    het = lmtest::bptest(linear)$statistic,
    het_terms = lmtest::bptest(linear, ~ age + city, data = mroz)$statistic,
    normality = tseries::jarque.bera.test(residuals(linear))$statistic
  )),
  weighted = c(compute_influence(weighted), list(
    het = 753 * summary(lm(pearson^2 ~ X))$r.squared,
    normality = tseries::jarque.bera.test(pearson)$statistic
  )),
  trials = c(compute_influence(trials), compute_classification(
    rep(1:0, c(sum(esoph$ncases), sum(esoph$ncontrols))), fitted(trials)[trial_rows]
  )),
  poisson = compute_influence(poisson),
  negbin = compute_influence(negbin),
  ordered = list(
    gvif = car::vif(ordered)[, "GVIF"], het = sum(ordered_het$fitted.values^2),
    table = unclass(unname(table(mroz$kids, predict(ordered)))),
    brier = sum((is_outcome - p)^2) / 753
  ),
  tobit = list(het = drop(score %*% solve(information, score)))
), "diagnostics")
