# Each meaning of weights=, with its covariances. Needs sandwich and survey.
source("tests/reference/common.R")
library(sandwich)

get_errors <- function(covariance) unname(sqrt(diag(covariance)))
describe_fit <- function(fit, cluster) {
  list(
    params = unname(coef(fit)),
    nonrobust = get_errors(vcov(fit)),
    HC0 = get_errors(sandwich(fit)),
    HC3 = get_errors(vcovHC(fit)),
    cluster = get_errors(vcovCL(fit, cluster = cluster))
  )
}

births <- transform(load_data("birthwt"), w = 50 + lwt %% 100, events = ftv + ptl)
births$trials <- births$events + 1 + births$age %% 4
repeated <- births[rep(seq_len(nrow(births)), births$w), ]
fit_glm <- function(formula, family, data = births) {
  # Large weights make the default start of a binomial fit diverge.
  fit <- glm(formula, family, data, weights = w, start = c(0, 0, 0), control = glm.control(1e-13, 200))
  describe_fit(fit, data$age)
}
fit_survey <- function(ids) {
  design <- survey::svydesign(ids, weights = ~w, data = births)
  get_errors(vcov(survey::svyglm(low ~ lwt + smoke, design, family = quasibinomial, control = strict_control)))
}

write_reference(list(
  trials = fit_glm(events / w ~ lwt + smoke, binomial, transform(births, w = trials)),
  exposure = suppressWarnings(fit_glm(events / w ~ lwt + smoke, poisson)),
  precision = describe_fit(lm(bwt ~ lwt + smoke, births, weights = w), births$age),
  gaussian = fit_glm(bwt ~ lwt + smoke, gaussian),
  logit = fit_glm(low ~ lwt + smoke, binomial),
  poisson = fit_glm(events ~ lwt + smoke, poisson),
  repeated = fit_glm(low ~ lwt + smoke, binomial, transform(repeated, w = 1)),
  survey = list(rows = fit_survey(~1), clusters = fit_survey(~age))
), "weights")
