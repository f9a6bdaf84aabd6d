# Tests, tests by term, searches and profile intervals.
source("tests/reference/common.R")

births <- load_data("birthwt")
births$race <- factor(births$race)
terms <- "age + lwt + race + smoke + ht + race:smoke"
build_formula <- function(response, terms) as.formula(paste(response, "~", terms))

# Scoring converges slowly for a probit, and glm stops once the deviance is constant. With
# this control it never stops early, and warns that it has not converged.
fixed_iterations <- list(epsilon = 1e-300, maxit = 40)

fit_model <- function(link, terms) {
  if (link == "gaussian") return(do.call("lm", list(build_formula("bwt", terms), quote(births))))
  arguments <- list(build_formula("low", terms), call("binomial", link), quote(births), control = quote(fixed_iterations))
  do.call("glm", arguments)
}

# confint interpolates, so the limits come from a root-finder on R's own fits.
compute_profile_limits <- function(model, link) {
  x <- model.matrix(model)
  y <- model.response(model.frame(model))
  statistic <- function(j, value) {
    offset <- x[, j] * value
    if (link == "gaussian") {
      rss <- sum(lm.fit(x[, -j], y - offset)$residuals^2)
      return(length(y) * log(rss / deviance(model)))
    }
    constrained <- glm.fit(x[, -j], y, offset = offset, family = binomial(link), control = fixed_iterations)
    constrained$deviance - deviance(model)
  }
  t(sapply(seq_len(ncol(x)), function(j) {
    error <- sqrt(vcov(model)[j, j])
    sapply(c(-4, 4), function(half_width) {
      uniroot(
        function(value) statistic(j, value) - qchisq(0.95, 1),
        sort(coef(model)[j] + c(0, half_width) * error), tol = 1e-12 * error
      )$root
    })
  }))
}

summarize_terms <- function(table, statistic, p) {
  has_p_value <- !is.na(table[[p]])
  list(term = I(rownames(table)[has_p_value]), statistic = I(table[[statistic]][has_p_value]),
       df = I(table$Df[has_p_value]), p_value = I(table[[p]][has_p_value]))
}

compute_tests <- function(link) {
  full <- fit_model(link, terms)
  small <- fit_model(link, "age + lwt + smoke")
  # age = 2 * lwt and ht = 1, built into the design.
  constrained <- fit_model(link, "I(2 * age + lwt) + race + smoke + race:smoke + offset(ht)")
  hypothesis <- c("age = 2*lwt", "ht = 1")
  robust <- sandwich::vcovHC(full, "HC0")
  scope <- ~ . + ui + ptl + age:race + lwt:smoke
  common <- list(
    profile = compute_profile_limits(full, link),
    lr_nested = lmtest::lrtest(small, full)$Chisq[2],
    lr_tied = 2 * c(logLik(full) - logLik(constrained)),
    wald_nested = lmtest::waldtest(small, full, test = "Chisq")$Chisq[2],
    wald_tied = car::linearHypothesis(full, hypothesis, test = "Chisq")$Chisq[2],
    robust_tied = car::linearHypothesis(full, hypothesis, test = "Chisq", vcov. = robust)$Chisq[2],
    robust_overall = lmtest::waldtest(fit_model(link, "1"), full, vcov = robust, test = "Chisq")$Chisq[2],
    backward = I(labels(terms(MASS::stepAIC(update(full, scope), trace = 0)))),
    bic = I(labels(terms(step(update(full, scope), trace = 0, k = log(189))))),
    both = I(labels(terms(step(small, list(upper = ~ (age + lwt + smoke + race + ui + ht)^2), trace = 0))))
  )
  if (link == "gaussian") {
    return(c(common, list(
      anova2_F = summarize_terms(car::Anova(full), "F value", "Pr(>F)"),
      anova2_robust = summarize_terms(car::Anova(full, vcov. = robust), "F", "Pr(>F)"),
      anova1_F = summarize_terms(anova(full), "F value", "Pr(>F)"),
      drop1_F = summarize_terms(drop1(full, test = "F"), "F value", "Pr(>F)"),
      add1_F = summarize_terms(add1(full, scope, test = "F"), "F value", "Pr(>F)"),
      sequence = anova(fit_model(link, "age"), small, full)$F[-1],
      confint = unname(confint(full))
    )))
  }
  c(common, list(
    lm_nested = anova(small, full, test = "Rao")$Rao[2],
    lm_tied = compute_rao(full, constrained),
    anova2_lr = summarize_terms(car::Anova(full), "LR Chisq", "Pr(>Chisq)"),
    anova2_wald = summarize_terms(car::Anova(full, test = "Wald"), "Chisq", "Pr(>Chisq)"),
    anova1_lr = summarize_terms(anova(full, test = "LRT"), "Deviance", "Pr(>Chi)"),
    anova1_lm = summarize_terms(anova(full, test = "Rao"), "Rao", "Pr(>Chi)"),
    drop1_lr = summarize_terms(drop1(full, test = "LRT"), "LRT", "Pr(>Chi)"),
    drop1_lm = summarize_terms(drop1(full, test = "Rao"), "Rao score", "Pr(>Chi)"),
    add1_lr = summarize_terms(add1(full, scope, test = "LRT"), "LRT", "Pr(>Chi)"),
    add1_lm = summarize_terms(add1(full, scope, test = "Rao"), "Rao score", "Pr(>Chi)"),
    sequence = anova(fit_model(link, "age"), small, full)$Deviance[-1]
  ))
}

# Rao's statistic is the explained sum of squares of the working residuals.
compute_rao <- function(full, small) {
  weights <- small$weights
  sum(weights * lm.wfit(model.matrix(full), small$residuals, weights)$fitted.values^2)
}

summarize_firth <- function(formula, data) {
  control <- logistf::logistf.control(maxit = 1000, lconv = 1e-13, gconv = 1e-12, xconv = 1e-12)
  plcontrol <- logistf::logistpl.control(maxit = 1000, lconv = 1e-12, xconv = 1e-12)
  model <- logistf::logistf(formula, data, control = control, plcontrol = plcontrol)
  joint <- logistf::logistftest(model, test = 2:3, values = c(0.5, 0), control = control)
  list(
    params = unname(coef(model)), bse = sqrt(diag(unname(model$var))),
    conf_int = unname(cbind(model$ci.lower, model$ci.upper)), pvalues = unname(model$prob),
    llf = model$loglik[["full"]], llnull = model$loglik[["null"]],
    joint = 2 * abs(diff(unname(joint$loglik)))
  )
}

summarize_weibull <- function() {
  veteran <- load_data("veteran")
  control <- survival::survreg.control(rel.tolerance = 1e-13, maxiter = 200)
  refit <- function(formula, ...) survival::survreg(formula, veteran, control = control, ...)
  formula <- survival::Surv(time) ~ karno + age
  full <- refit(formula)
  compute_lr <- function(model) 2 * (full$loglik[2] - model$loglik[2])
  find_limits <- function(statistic, brackets) sapply(brackets, function(bracket) {
    uniroot(function(v) statistic(v) - qchisq(0.95, 1), bracket, tol = 1e-13)$root
  })
  list(
    wald_shape = summary(full)$table["Log(scale)", "z"]^2,
    lr_shape = compute_lr(refit(formula, scale = 1)),
    lr_karno = compute_lr(refit(survival::Surv(time) ~ age)),
    shape = find_limits(function(v) compute_lr(refit(formula, scale = 1 / v)), list(c(0.7, 1 / full$scale), c(1 / full$scale, 1.4))),
    karno = find_limits(function(v) {
      veteran$constrained <- v * veteran$karno
      compute_lr(survival::survreg(survival::Surv(time) ~ age + offset(constrained), veteran, control = control))
    }, list(c(0.01, coef(full)[[2]]), c(coef(full)[[2]], 0.06)))
  )
}

summarize_proportion <- function(x, n) list(
  x = x, n = n,
  wilson = c(suppressWarnings(prop.test(x, n, correct = FALSE))$conf.int),
  exact = c(binom.test(x, n)$conf.int)
)

write_reference(list(
  models = sapply(c("logit", "probit", "gaussian"), compute_tests, simplify = FALSE),
  firth = list(
    sex2 = summarize_firth(case ~ age + oc + vic + vicl + vis + dia, load_data("sex2")),
    separated = summarize_firth(y ~ x + z, data.frame(y = rep(0:1, each = 5), x = 1:10, z = c(0, 1, 1, 0, 0, 1, 0, 1, 1, 1)))
  ),
  weibull = summarize_weibull(),
  proportions = list(summarize_proportion(0, 10), summarize_proportion(3, 10), summarize_proportion(10, 10), summarize_proportion(59, 189))
), "inference")
