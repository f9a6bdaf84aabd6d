# Standard errors from the sandwich package, for tests/inference/test_covariances.py.
source("tests/reference/common.R")
library(sandwich)

compute_errors <- function(v) unname(sqrt(diag(v)))

compute_all_errors <- function(fit, data, first_cluster, second_cluster) {
  compute_cluster_errors <- function(ids, ...) compute_errors(vcovCL(fit, cluster = data[ids], ...))
  results <- lapply(c(HC0 = "HC0", HC1 = "HC1", HC2 = "HC2", HC3 = "HC3"),
                    function(type) compute_errors(vcovHC(fit, type = type)))
  c(results, list(
    cluster = compute_cluster_errors(first_cluster, type = "HC0"),
    two_way = compute_cluster_errors(c(first_cluster, second_cluster), type = "HC0"),
    stata_regress = compute_cluster_errors(first_cluster, type = "HC1"),
    HAC = compute_errors(NeweyWest(fit, lag = 4, prewhite = FALSE, adjust = FALSE)),
    opg = compute_errors(vcovOPG(fit))
  ))
}

# Refit from the estimate, so that glm's weights are those at the maximum.
fit_glm_twice <- function(...) {
  fit <- glm(..., control = strict_control)
  glm(..., control = strict_control, start = coef(fit))
}

mroz <- load_data("mroz")
mroz$w <- 1 + mroz$age %% 4 / 2
esoph <- load_data("esoph")
esoph$age <- as.numeric(esoph$agegp)
esoph$alcohol <- as.numeric(esoph$alcgp)
esoph$cell <- seq_len(nrow(esoph)) %% 13
esoph$other <- seq_len(nrow(esoph)) %/% 5
quine <- load_data("quine")
quine$cell <- seq_len(nrow(quine)) %% 23
quine$other <- seq_len(nrow(quine)) %/% 5

participation <- inlf ~ nwifeinc + educ + exper + factor(kidslt6 > 0)
hours <- hours ~ nwifeinc + educ + exper + factor(kidslt6 > 0)
compute_mroz_errors <- function(fit) compute_all_errors(fit, mroz, "age", "huseduc")
weighted <- glm(participation, quasibinomial, mroz, weights = w, control = strict_control)

veteran <- load_data("veteran")
weibull <- survival::survreg(
  survival::Surv(time) ~ karno + age, veteran,
  control = survival::survreg.control(rel.tolerance = 1e-13)
)

write_reference(list(
  logit = compute_mroz_errors(fit_glm_twice(participation, binomial, mroz)),
  probit = compute_mroz_errors(fit_glm_twice(participation, binomial("probit"), mroz)),
  linear = compute_mroz_errors(lm(hours, mroz)),
  weighted_linear = compute_mroz_errors(lm(hours, mroz, weights = w)),
  weighted_logit = compute_mroz_errors(update(weighted, start = coef(weighted))),
  trials = compute_all_errors(
    fit_glm_twice(cbind(ncases, ncontrols) ~ age + alcohol, binomial, esoph),
    esoph, "cell", "other"
  ),
  offset = compute_all_errors(
    fit_glm_twice(Days ~ Eth + Age + offset(cell / 20), poisson, quine),
    quine, "cell", "other"
  ),
  three_way = compute_errors(vcovCL(
    lm(hours, mroz), cluster = mroz[c("age", "huseduc", "husage")], type = "HC0"
  )),
  weibull = lapply(list(
    HC0 = sandwich(weibull),
    opg = vcovOPG(weibull),
    cluster = vcovCL(weibull, cluster = veteran$diagtime, type = "HC0"),
    HAC = NeweyWest(weibull, lag = 4, prewhite = FALSE, adjust = FALSE)
  ), function(v) compute_errors(v)[1:3])
), "covariances")
