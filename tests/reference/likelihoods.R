# Counts, ordered and multinomial outcomes, censoring, other links and ancillary formulas.
# Needs MASS, nnet, AER and survival.
#
# Each case has the fit of an R routine. As most of those stop early or report
# conditional or numerical standard errors, each is refined by Newton steps on the
# symbolic derivatives of its log-likelihood, which also give the observed information.
source("tests/reference/common.R")
library(survival)

# `text` is a row's log-likelihood in the linear predictors, which are named in `designs`.
refine_fit <- function(start, llf, text, designs, values, weights = 1) {
  rows <- deriv3(str2lang(text), names(designs))
  predictor_index <- rep(seq_along(designs), sapply(designs, ncol))
  params <- unname(start)
  for (step in 1:6) {
    predictors <- lapply(seq_along(designs), function(i) drop(designs[[i]] %*% params[predictor_index == i]))
    evaluation <- eval(rows, c(setNames(predictors, names(designs)), values))
    score <- unlist(lapply(seq_along(designs), function(i) {
      crossprod(designs[[i]], weights * attr(evaluation, "gradient")[, i])
    }))
    information <- matrix(0, length(params), length(params))
    for (i in seq_along(designs)) for (j in seq_along(designs)) {
      information[predictor_index == i, predictor_index == j] <-
        -crossprod(designs[[i]], weights * attr(evaluation, "hessian")[, i, j] * designs[[j]])
    }
    params <- params + solve(information, score)
  }
  errors <- sqrt(diag(solve(information)))
  stopifnot(abs(params - start) < 1e-4 * errors, abs(sum(weights * evaluation) - llf) < 1e-7)
  list(params = I(params), errors = I(errors), llf = as.numeric(llf))
}
build_intercept <- function(data) matrix(1, nrow(data))
results <- list()

insurance <- load_data("insurance")
fit <- glm(Claims ~ District + Group + Age + offset(log(Holders)), poisson, insurance, control = strict_control)
results$poisson <- c(
  refine_fit(coef(fit), logLik(fit), "y * (e + o) - exp(e + o) - lgamma(y + 1)",
        list(e = model.matrix(fit)), list(y = fit$y, o = fit$offset)),
  list(deviance = deviance(fit), null_deviance = fit$null.deviance, aic = AIC(fit),
       fitted = unname(head(fitted(fit))), resid_dev = unname(head(residuals(fit))),
       resid_pearson = unname(head(residuals(fit, "pearson"))))
)

quine <- load_data("quine")
fit <- MASS::glm.nb(Days ~ Eth + Sex * Age + Lrn, quine, control = glm.control(1e-13, 200))
results$negative_binomial <- c(
  refine_fit(c(coef(fit), -log(fit$theta)), logLik(fit),
        "lgamma(y + exp(-a)) - lgamma(exp(-a)) - lgamma(y + 1) + y * (a + e) - (y + exp(-a)) * log(1 + exp(a + e))",
        list(e = model.matrix(fit), a = build_intercept(quine)), list(y = fit$y)),
  list(deviance = deviance(fit), aic = AIC(fit), fitted = unname(head(fitted(fit))),
       expected_errors = unname(sqrt(diag(vcov(fit)))),
       resid_dev = unname(head(residuals(fit))),
       resid_pearson = unname(head(residuals(fit, "pearson"))))
)

housing <- load_data("housing")
design <- model.matrix(~ Infl + Type + Cont, housing)
outcome <- setNames(lapply(1:3, function(j) 1 * (as.integer(housing$Sat) == j)), c("y1", "y2", "y3"))
cdfs <- c(logistic = "(1 / (1 + exp(-(%s))))", probit = "pnorm(%s)")
for (method in names(cdfs)) {
  polr <- function(formula) {
    MASS::polr(formula, housing, weights = Freq, method = method, control = list(reltol = 1e-16, maxit = 1000))
  }
  fit <- polr(Sat ~ Infl + Type + Cont)
  cdf <- sprintf(cdfs[[method]], c("a - e", "b - e"))
  text <- sprintf("log(y1 * %1$s + y2 * (%2$s - %1$s) + y3 * (1 - %2$s))", cdf[1], cdf[2])
  results[[paste0("ordered_", method)]] <- c(
    refine_fit(c(coef(fit), fit$zeta), logLik(fit), text,
          list(e = design[, -1], a = build_intercept(housing), b = build_intercept(housing)), outcome, housing$Freq),
    list(deviance = deviance(fit), aic = AIC(fit), fitted = unname(head(fitted(fit))),
         llnull = as.numeric(logLik(polr(Sat ~ 1))))
  )
}

fit <- nnet::multinom(Sat ~ Infl + Type + Cont, housing, weights = Freq, reltol = 1e-16, maxit = 1000, trace = FALSE)
results$multinomial <- c(
  refine_fit(c(t(coef(fit))), logLik(fit), "y2 * a + y3 * b - log(1 + exp(a) + exp(b))",
        list(a = design, b = design), outcome, housing$Freq),
  list(deviance = deviance(fit), aic = AIC(fit), fitted = unname(head(fitted(fit))))
)

# survreg's covariance is the exact observed one.
summarize_survreg <- function(fit, sign = 1) {
  list(params = unname(c(coef(fit), sign * log(fit$scale))), errors = unname(sqrt(diag(vcov(fit)))),
       llf = fit$loglik[2], llnull = fit$loglik[1], aic = AIC(fit))
}
survreg_control <- survreg.control(rel.tolerance = 1e-13, maxiter = 200)
affairs <- load_data("affairs")
affairs$capped <- pmin(affairs$affairs, 7)
results$tobit <- summarize_survreg(AER::tobit(affairs ~ age + yearsmarried + rating, data = affairs, control = survreg_control))
fit <- AER::tobit(capped ~ age + yearsmarried + rating, right = 7, data = affairs, control = survreg_control)
compute_mean <- function(eta) {
  integrate(function(t) pnorm(t, eta, fit$scale, lower.tail = FALSE), 0, 7, rel.tol = 1e-12)$value
}
results$tobit_both <- c(summarize_survreg(fit), list(fitted = unname(sapply(head(fit$linear.predictors), compute_mean))))
results$tobit_by_gender <- {
  fit <- AER::tobit(affairs ~ age + rating + strata(gender), data = affairs, control = survreg_control)
  list(params = unname(c(coef(fit), log(fit$scale))), errors = unname(sqrt(diag(vcov(fit)))), llf = fit$loglik[2])
}
veteran <- load_data("veteran")
results$weibull <- summarize_survreg(survreg(Surv(time) ~ karno + celltype, veteran, control = survreg_control), -1)

mroz <- load_data("mroz")
cdfs <- c(cloglog = "(1 - exp(-exp(e)))", cauchit = "(0.5 + atan(e) / pi)")
for (link in names(cdfs)) {
  fit <- glm(inlf ~ educ + age + kidslt6, binomial(link), mroz, control = strict_control)
  text <- sprintf("y * log(%1$s) + (1 - y) * log(1 - %1$s)", cdfs[[link]])
  results[[link]] <- refine_fit(coef(fit), logLik(fit), text, list(e = model.matrix(fit)), list(y = fit$y))
}
fit <- glm(1 - inlf ~ educ + age + kidslt6, binomial("cloglog"), mroz, control = strict_control)
results$loglog <- refine_fit(-coef(fit), logLik(fit), "-y * exp(-e) + (1 - y) * log(1 - exp(-exp(-e)))",
                        list(e = model.matrix(fit)), list(y = mroz$inlf))

# The heteroskedastic models have no routine in these packages, so optim starts them.
fit_with_optim <- function(start, text, designs, values) {
  first <- seq_len(ncol(designs$e))
  compute_loglike <- function(p) {
    sum(eval(str2lang(text), c(list(e = designs$e %*% p[first], s = designs$s %*% p[-first]), values)))
  }
  for (restart in 1:5) {
    control <- list(fnscale = -1, reltol = 1e-16, maxit = 5000, ndeps = rep(1e-6, length(start)))
    start <- optim(start, compute_loglike, method = "BFGS", control = control)$par
  }
  refine_fit(start, compute_loglike(start), text, designs, values)
}
results$heteroskedastic_probit <- fit_with_optim(
  rep(0, 6), "log(pnorm((2 * y - 1) * e / exp(s)))",
  list(e = model.matrix(~ educ + age + kidslt6, mroz), s = as.matrix(mroz[c("kidsge6", "city")])),
  list(y = mroz$inlf)
)
employed <- mroz[mroz$inlf == 1, ]
results$heteroskedastic_linear <- fit_with_optim(
  rep(0, 5), "-0.5 * (log(2 * pi) + s + (y - e)^2 / exp(s))",
  list(e = model.matrix(~ educ + exper, employed), s = model.matrix(~ exper, employed)),
  list(y = employed$lwage)
)

write_reference(results, "likelihoods")
