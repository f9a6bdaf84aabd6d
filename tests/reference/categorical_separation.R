# Ordered and multinomial fits under quasi-complete separation. R stops at large finite
# coefficients, so its other results approximate the limit.
source("tests/reference/common.R")
library(marginaleffects)
set.seed(7)

simulate_data <- function(empty_cells) {
  data <- data.frame(x = round(rnorm(90), 2), g = rep(c("a", "b", "c"), 30))
  data$y <- findInterval(data$x + 2 * rlogis(90), c(-1.5, 0, 1.5))
  data[!paste0(data$g, data$y) %in% empty_cells, ]
}

fit_model <- function(model, formula, data) {
  data$y <- factor(data$y)
  if (model == "MNLogit") {
    return(do.call(nnet::multinom, list(
      formula, data, trace = FALSE, reltol = 1e-16, maxit = 5000, Hess = TRUE
    )))
  }
  link <- if (model == "OrderedLogit") "logit" else "probit"
  do.call(ordinal::clm, list(formula, data = data, link = link, gradTol = 1e-10))
}

summarize_case <- function(model, empty_cells) {
  data <- simulate_data(empty_cells)
  fit <- suppressWarnings(fit_model(model, y ~ g + x, data))
  # The pseudo-inverse omits the directions of divergence, which have no information.
  covariance <- MASS::ginv(fit$Hessian, tol = 1e-6)
  dimnames(covariance) <- dimnames(fit$Hessian)
  if (model == "MNLogit") {
    params <- c(t(coef(fit)))
    errors <- sqrt(diag(covariance))
    probabilities <- fitted(fit)
  } else {
    params <- c(fit$beta, fit$alpha)
    errors <- sqrt(diag(covariance))[names(params)]
    probabilities <- predict(fit, data[c("g", "x")])$fit
  }
  slopes <- avg_slopes(fit, variables = "x", vcov = covariance, numderiv = "richardson")
  list(
    model = model, data = as.list(data), llf = c(logLik(fit)), params = params,
    bse = errors, probabilities = unname(probabilities),
    llf_without_g = c(logLik(fit_model(model, y ~ x, data))),
    llf_without_x = c(logLik(suppressWarnings(fit_model(model, y ~ g, data)))),
    slopes = slopes$estimate, slope_errors = slopes$std.error
  )
}

write_reference(list(
  empty_cell = summarize_case("MNLogit", "b2"),
  empty_base_outcome = summarize_case("MNLogit", "c0"),
  empty_cells_in_base_level = summarize_case("MNLogit", c("a0", "a3", "b1")),
  one_outcome_in_level = summarize_case("OrderedLogit", c("c0", "c1", "c2")),
  one_outcome_in_base_level = summarize_case("OrderedProbit", c("a1", "a2", "a3")),
  diverging_cuts = summarize_case("OrderedLogit", c("a2", "a3", "b0", "c0")),
  diverging_last_cut = summarize_case("OrderedProbit", c("a3", "b0", "b1", "c3"))
), "categorical_separation")
