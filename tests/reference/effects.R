# Marginal effects, margins, predictions and the delta method, for tests/inference.
source("tests/reference/common.R")
suppressMessages(library(marginaleffects))

birthwt <- load_data("birthwt")
birthwt$race <- factor(birthwt$race)
insurance <- load_data("insurance")
new_data <- data.frame(age = c(17, 25, 50), lwt = c(90, 130, 260), smoke = c(0, 1, 1),
                  race = factor(c(1, 3, 2)))

# marginaleffects' default forward differences give only about five digits.
estimate_precisely <- function(f, ...) {
  numderiv <- list("richardson", d = 0.01)
  output <- as.data.frame(do.call(f, list(..., numderiv = numderiv)))
  list(estimate = I(output$estimate), std_error = I(output$std.error))
}
compute_slopes <- function(fit, variables, ...) {
  slopes <- lapply(variables, function(v) estimate_precisely(avg_slopes, fit, variables = v, eps = 1e-3, ...))
  lapply(c(estimate = "estimate", std_error = "std_error"),
         function(column) I(unlist(lapply(slopes, `[[`, column))))
}
apply_delta_method <- function(fit, text) {
  output <- car::deltaMethod(fit, text, parameterNames = paste0("b", seq_along(coef(fit))))
  list(estimate = I(output$Estimate), std_error = I(output$SE))
}

compute_effects <- function(fit) {
  all_variables <- c("smoke", "age", "lwt", "race")
  numeric_variables <- c("age", "lwt")
  build_grid <- function(...) datagrid(model = fit, ..., grid_type = "counterfactual")
  list(
    overall = compute_slopes(fit, all_variables),
    eyex = compute_slopes(fit, numeric_variables, slope = "eyex"),
    eydx = compute_slopes(fit, numeric_variables, slope = "eydx"),
    dyex = compute_slopes(fit, numeric_variables, slope = "dyex"),
    by = compute_slopes(fit, "age", by = "race"),
    at = compute_slopes(fit, "age", newdata = build_grid(lwt = c(100, 150)), by = "lwt"),
    robust = compute_slopes(fit, all_variables, vcov = sandwich::vcovHC(fit, "HC0")),
    pair = estimate_precisely(avg_comparisons, fit, variables = list(age = c(25, 35))),
    margins = estimate_precisely(avg_predictions, fit, variables = list(smoke = 0:1), type = "response"),
    margins_by = estimate_precisely(avg_predictions, fit, by = "race", type = "response"),
    log_ratio = estimate_precisely(avg_comparisons, fit, variables = "smoke", comparison = "lnratioavg"),
    peak = apply_delta_method(fit, "-b3 / (2 * b4)"),
    nonlinear = apply_delta_method(fit, "exp(b4) * b5^2 / sqrt(1 + b6^2)")
  )
}

compute_predictions <- function(fit) {
  link <- predict(fit, new_data, se.fit = TRUE)
  mean <- predict(fit, new_data, type = "response", se.fit = TRUE)
  # The family's linkinv clips at 2e-16.
  cdf <- list(logit = plogis, probit = pnorm)[[family(fit)$link]]
  limits <- lapply(c(-1, 1), function(side) {
    cdf(link$fit + side * qnorm(0.95) * link$se.fit)
  })
  list(estimate = mean$fit, std_error = mean$se.fit, conf_low = limits[[1]], conf_high = limits[[2]])
}

terms <- "~ smoke * age + I(age^2) + log(lwt) + race"
summarize_binary <- function(link) {
  fit <- glm(as.formula(paste("low", terms)), binomial(link), birthwt, control = strict_control)
  c(compute_effects(fit), list(prediction = compute_predictions(fit)))
}

linear <- lm(as.formula(paste("bwt", terms)), birthwt)
compute_intervals <- function(fit, ...) {
  mean <- predict(fit, new_data, interval = "confidence", level = 0.9, se.fit = TRUE)
  observation <- predict(fit, new_data, interval = "prediction", level = 0.9, ...)
  list(estimate = mean$fit[, 1], std_error = mean$se.fit, conf_low = mean$fit[, 2],
       conf_high = mean$fit[, 3], pred_low = observation[, 2], pred_high = observation[, 3])
}

claims <- glm(Claims ~ Age + Group + offset(log(Holders)), poisson, insurance, control = strict_control)

write_reference(list(
  Logit = summarize_binary("logit"),
  Probit = summarize_binary("probit"),
  LinearML = c(compute_effects(linear), list(prediction = compute_intervals(linear))),
  weighted = compute_intervals(update(linear, weights = lwt), weights = new_data$lwt),
  poisson = estimate_precisely(avg_comparisons, claims, variables = "Age")
), "effects")
