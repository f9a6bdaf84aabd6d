# Link-scale intervals of margins, Pearson dispersions, pseudo-R² and estimability.
source("tests/reference/common.R")
options(marginaleffects_safe = FALSE)

birthwt <- load_data("birthwt")
quine <- load_data("quine")
esoph <- load_data("esoph")
affairs <- load_data("affairs")

# marginaleffects applies the link to each average, and transforms its interval back.
compute_margins <- function(fit, variables) {
  link <- family(fit)
  margins <- marginaleffects::avg_predictions(
    fit,
    variables = variables, type = "response", numderiv = "richardson",
    hypothesis = function(x) data.frame(term = seq_len(nrow(x)), estimate = link$linkfun(x$estimate)),
    transform = link$linkinv
  )
  list(estimate = margins$estimate, conf_low = margins$conf.low, conf_high = margins$conf.high)
}

fit_binary <- function(link) glm(low ~ ht + age + lwt, binomial(link), birthwt, control = strict_control)
poisson_fit <- glm(Days ~ Eth + Age, poisson, quine, control = strict_control)
negbin_fit <- MASS::glm.nb(Days ~ Eth + Age, quine, control = glm.control(1e-13, 200))
tobit_fit <- AER::tobit(affairs ~ age + rating, data = affairs)
grouped_fit <- glm(cbind(ncases, ncontrols) ~ agegp, quasibinomial, esoph, control = strict_control)

# A coefficient is estimable if its unit vector lies in the row space of the design.
design <- model.matrix(~ age + I(race == 3) + factor(race), birthwt)
null_basis <- estimability::nonest.basis(design)

write_reference(list(
  margins = list(
    logit = compute_margins(fit_binary("logit"), list(ht = 0:1)),
    probit = compute_margins(fit_binary("probit"), list(ht = 0:1)),
    cloglog = compute_margins(fit_binary("cloglog"), list(ht = 0:1)),
    poisson = compute_margins(glm(ftv ~ ht + age + lwt, poisson, birthwt, control = strict_control), list(ht = 0:1))
  ),
  dispersion = list(
    poisson = summary(update(poisson_fit, family = quasipoisson))$dispersion,
    binomial = summary(grouped_fit)$dispersion
  ),
  pseudo_r2 = list(
    poisson = 1 - poisson_fit$deviance / poisson_fit$null.deviance,
    negative_binomial = 1 - negbin_fit$deviance / negbin_fit$null.deviance,
    tobit = 1 - exp(-2 * diff(tobit_fit$loglik) / nrow(affairs))
  ),
  is_estimable = setNames(as.list(estimability::is.estble(diag(ncol(design)), null_basis)), colnames(design))
), "reporting")
