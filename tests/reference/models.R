# R's fits of the four basic models, for tests/models/test_against_r.py.
source("tests/reference/common.R")

# A case's options are keywords of from_formula, and mean the same here.
case <- function(data, formula, ...) list(data = data, formula = formula, options = list(...))

binary_cases <- list(
  mroz = case("mroz", "inlf ~ nwifeinc + educ + exper + I(exper**2) + age + kidslt6 + kidsge6"),
  birthwt = case("birthwt", "low ~ factor(race) * smoke + age + lwt + ht + ui"),
  swisslabor = case("swisslabor", "participation ~ income + age + I(age^2) + education * foreign"),
  cowles = case("cowles", "volunteer ~ sex * neuroticism * extraversion"),
  missing = case("titanicsurvival", "survived ~ (sex + age + passengerClass)^2"),
  event = case("bacteria", "y ~ trt * week", event = "n"),
  cbind = case("esoph", "cbind(ncases, ncontrols) ~ agegp + alcgp + tobgp"),
  trials = case("insurance", "Claims ~ District + Group * Age", trials = "Holders"),
  freq_weights = case("housing", "Cont ~ Infl * Type + Sat", freq_weights = "Freq"),
  offset = case("mroz", "inlf ~ educ * city + age", offset = "mtr"),
  offset_term = case("birthwt", "low ~ smoke * age + offset(-log(lwt) / 2)"),
  subset = case("affairs", "children ~ gender * yearsmarried + rating", subset = "age < 45"),
  no_intercept = case("birthwt", "low ~ 0 + age + lwt + smoke"),
  no_intercept_offset = case("mroz", "inlf ~ educ + age - 1", offset = "mtr"),
  cell_means = case("titanicsurvival", "survived ~ 0 + passengerClass + sex + age"),
  together = case(
    "mroz", "cbind(kidslt6, kidsge6) ~ age + lwage * city",
    freq_weights = "motheduc", offset = "mtr", subset = "kidslt6 + kidsge6 > 0"
  )
)

linear_cases <- list(
  warpbreaks = case("warpbreaks", "breaks ~ wool * tension"),
  quine = case("quine", "log(Days + 1) ~ Eth * Sex + Age + Lrn"),
  birthwt = case("birthwt", "bwt ~ factor(race) * smoke + age + lwt"),
  prestige = case("prestige", "prestige ~ (education + log(income)) * type"),
  missing = case("mroz", "lwage ~ educ * city + exper + I(exper^2)"),
  subset = case("airquality", "Ozone ~ Wind * Temp + Solar.R + factor(Month)", subset = "Day > 3"),
  probability = case("swisslabor", "participation ~ income + education * foreign"),
  var_weights = case("prestige", "prestige ~ education * type + women", var_weights = "income"),
  freq_weights = case("birthwt", "bwt ~ smoke * age + ui", freq_weights = "ftv"),
  offset = case("mroz", "huswage ~ huseduc * city + husage", offset = "mtr"),
  no_intercept = case("airquality", "Ozone ~ 0 + Wind + Temp"),
  cell_means = case("warpbreaks", "breaks ~ 0 + tension + wool"),
  together = case(
    "mroz", "lwage ~ educ * city + exper",
    freq_weights = "motheduc", var_weights = "hours", offset = "mtr", subset = "age < 55"
  )
)

bernoulli_cases <- list(
  mroz = case("mroz", "inlf ~ 1"),
  cowles = case("cowles", "volunteer ~ sex"),
  titanic = case("titanicsurvival", "survived ~ passengerClass"),
  subset = case("birthwt", "low ~ factor(race)", subset = "age < 30"),
  event = case("bacteria", "y ~ trt", event = "n"),
  freq_weights = case("housing", "Cont ~ Type", freq_weights = "Freq")
)

# ---- From a case to the rows that R fits ----

get_option <- function(case, frame, name, default) {
  column <- case$options[[name]]
  if (is.null(column)) rep(default, nrow(frame)) else frame[[column]]
}

load_case <- function(case) {
  frame <- load_data(case$data)
  frame$.row <- seq_len(nrow(frame)) - 1 # As pandas numbers them.
  frame$.offset <- get_option(case, frame, "offset", 0)
  frame$.weight <- get_option(case, frame, "var_weights", 1)
  frame
}

# Frequency weights are defined as repeated rows, so R gets those.
select_rows <- function(case) {
  frame <- load_case(case)
  if (!is.null(case$options$subset)) {
    frame <- frame[eval(str2lang(case$options$subset), frame), ]
  }
  frame <- frame[complete.cases(frame[all.vars(as.formula(case$formula))]), ]
  frame[rep(seq_len(nrow(frame)), get_option(case, frame, "freq_weights", 1)), ]
}

encode_response <- function(case, frame) {
  y <- eval(as.formula(case$formula)[[2]], frame)
  if (!is.null(case$options$event)) y <- as.numeric(y == case$options$event)
  if (is.factor(y)) y <- as.numeric(y) - 1
  if (!is.null(case$options$trials)) y <- cbind(y, frame[[case$options$trials]] - y)
  y
}

build_formula <- function(case) as.formula(sub(".*~", ".y ~", case$formula))

# The null model has an intercept if the design spans a constant, and keeps the offset.
build_null_formula <- function(fit) {
  x <- model.matrix(fit)
  if (qr(cbind(1, x))$rank == ncol(x)) .y ~ 1 else .y ~ 0
}

# ---- Recorded quantities ----

space_indices <- function(n) round(seq(1, n, length.out = 5))

compute_inference <- function(estimate, covariance, df = Inf) {
  se <- sqrt(diag(covariance))
  half_width <- qt(0.975, df) * se
  list(
    bse = se, pvalues = 2 * pt(-abs(estimate / se), df),
    conf_low = estimate - half_width, conf_high = estimate + half_width,
    last_covariances = covariance[nrow(covariance), ]
  )
}

# The values in a few rows, and the sum of squares over the distinct rows.
summarize_rows <- function(frame, values) {
  distinct <- which(!duplicated(frame$.row))
  indices <- distinct[space_indices(length(distinct))]
  list(
    count = length(distinct), index = frame$.row[indices],
    values = lapply(values, function(v) v[indices]),
    squares = lapply(values, function(v) sum(v[distinct]^2))
  )
}

# New rows come from the whole data set, and include one with a missing value, if any.
compute_predictions <- function(case, fit, link = make.link("identity")) {
  frame <- load_case(case)
  linear <- predict(fit, frame)
  indices <- c(space_indices(nrow(frame)), head(which(is.na(linear)), 1))
  list(index = frame$.row[indices], linear = linear[indices], mean = link$linkinv(linear[indices]))
}

compute_statistics <- function(fit, null) {
  llr <- 2 * c(logLik(fit) - logLik(null))
  df_model <- df.residual(null) - df.residual(fit)
  list(
    llf = c(logLik(fit)), llnull = c(logLik(null)), llr = llr,
    llr_pvalue = pchisq(llr, df_model, lower.tail = FALSE),
    deviance = deviance(fit), null_deviance = deviance(null), aic = AIC(fit), bic = BIC(fit),
    nobs = nobs(fit), df_model = df_model, df_resid = df.residual(fit)
  )
}

# ---- Logit and probit ----

# glm stops when the deviance converges, with about half the digits of a probit's
# coefficients. Each restart takes one more step.
fit_glm_with_restarts <- function(formula, frame, link, offset) {
  frame$.offset <- offset
  start <- NULL
  for (restart in 1:30) {
    fit <- glm(
      formula, binomial(link), frame,
      offset = .offset, start = start, control = glm.control(1e-12, 100)
    )
    start <- coef(fit)
  }
  stopifnot(fit$converged)
  fit
}

# R differentiates the log-likelihood of each row symbolically.
compute_row_derivatives <- function(fit) {
  loglike <- switch(fit$family$link,
    logit = ~ -yes * log(1 + exp(-eta)) - no * log(1 + exp(eta)),
    probit = ~ yes * log(pnorm(eta)) + no * log(pnorm(-eta))
  )
  trials <- fit$prior.weights
  inputs <- list(eta = fit$linear.predictors, yes = trials * fit$y, no = trials * (1 - fit$y))
  value <- eval(deriv3(loglike, "eta"), inputs)
  list(first = c(attr(value, "gradient")), second = c(attr(value, "hessian")))
}

# Each trial counts as a 0/1 row.
compute_pseudo_r2 <- function(fit, null) {
  yes <- round(fit$prior.weights * fit$y)
  no <- fit$prior.weights - yes
  row <- c(rep(seq_along(yes), yes), rep(seq_along(no), no))
  y <- rep(1:0, c(sum(yes), sum(no)))
  n <- length(y)
  p <- fitted(fit)[row]
  eta <- fit$linear.predictors[row]
  llf <- sum(dbinom(y, 1, p, log = TRUE))
  llnull <- sum(dbinom(y, 1, fitted(null)[row], log = TRUE))
  llr <- 2 * (llf - llnull)
  explained <- mean((eta - mean(eta))^2)
  error_variance <- c(logit = pi^2 / 3, probit = 1)[[fit$family$link]]
  list(
    aldrich_nelson = llr / (llr + n),
    mcfadden = 1 - llf / llnull,
    mcfadden_adj = 1 - (llf - fit$rank) / llnull,
    cox_snell = 1 - exp(-llr / n),
    nagelkerke = (1 - exp(-llr / n)) / (1 - exp(2 * llnull / n)),
    veall_zimmermann = llr / (llr + n) * (n - 2 * llnull) / (-2 * llnull),
    mckelvey_zavoina = explained / (explained + error_variance),
    efron = 1 - sum((y - p)^2) / sum((y - mean(y))^2),
    tjur = mean(p[y == 1]) - mean(p[y == 0])
  )
}

summarize_binary <- function(case, link) {
  frame <- select_rows(case)
  frame$.y <- encode_response(case, frame)
  fit <- fit_glm_with_restarts(build_formula(case), frame, link, frame$.offset)
  null <- fit_glm_with_restarts(build_null_formula(fit), frame, link, fit$offset)
  x <- model.matrix(fit)
  derivatives <- compute_row_derivatives(fit)
  observed <- solve(crossprod(x, -derivatives$second * x))
  newton_step <- observed %*% crossprod(x, derivatives$first)
  stopifnot(abs(newton_step) < 1e-10 * abs(coef(fit)))
  c(case, list(
    names = names(coef(fit)), factors = I(as.character(names(fit$xlevels))), params = coef(fit),
    observed = compute_inference(coef(fit), observed),
    expected = if (link == "probit") compute_inference(coef(fit), vcov(fit)),
    statistics = compute_statistics(fit, null), pseudo_r2 = compute_pseudo_r2(fit, null),
    rows = summarize_rows(frame, list(
      fittedvalues = fitted(fit), linear_predictor = fit$linear.predictors,
      resid_response = resid(fit, "response"), resid_pearson = resid(fit, "pearson"),
      resid_dev = resid(fit, "deviance"), resid_generalized = derivatives$first
    )),
    predictions = compute_predictions(case, fit, fit$family)
  ))
}

# ---- The normal linear model ----

summarize_linear <- function(case) {
  frame <- select_rows(case)
  frame$.y <- encode_response(case, frame)
  fit <- lm(build_formula(case), frame, offset = .offset, weights = .weight)
  null <- lm(build_null_formula(fit), frame, offset = .offset, weights = .weight)
  n <- nobs(fit)
  f_test <- anova(null, fit)[2, ]
  sigma2 <- deviance(fit) / n
  c(case, list(
    names = names(coef(fit)), factors = I(as.character(names(fit$xlevels))), params = coef(fit),
    observed = compute_inference(coef(fit), vcov(fit) * df.residual(fit) / n),
    small_sample = compute_inference(coef(fit), vcov(fit), df.residual(fit)),
    statistics = c(compute_statistics(fit, null), list(
      sigma2 = sigma2, ssr = deviance(fit), rsquared = 1 - deviance(fit) / deviance(null),
      rsquared_adj = 1 - (sigma(fit) / sigma(null))^2
    )),
    f_test = list(fvalue = f_test$F, f_pvalue = f_test$`Pr(>F)`),
    sigma2_std_error = sigma2 * sqrt(2 / n),
    rows = summarize_rows(frame, list(
      fittedvalues = fitted(fit), linear_predictor = fitted(fit), resid = resid(fit),
      resid_response = resid(fit, "response"), resid_pearson = resid(fit, "pearson"),
      resid_dev = resid(fit, "deviance")
    )),
    predictions = compute_predictions(case, fit)
  ))
}

# ---- Bernoulli: a binomial glm with the identity link and a column for each group ----

summarize_bernoulli <- function(case) {
  frame <- select_rows(case)
  frame$.y <- encode_response(case, frame)
  formula <- build_formula(case)
  if (length(labels(terms(formula)))) formula <- update(formula, ~ . - 1)
  fit <- fit_glm_with_restarts(formula, frame, "identity", 0)
  null <- fit_glm_with_restarts(.y ~ 1, frame, "identity", 0)
  recorded <- compute_statistics(fit, null)
  if (recorded$df_model == 0) recorded[c("llr", "llr_pvalue")] <- NULL
  c(case, list(
    levels = I(as.character(unlist(fit$xlevels))), params = coef(fit),
    observed = compute_inference(coef(fit), vcov(fit))[c("bse", "conf_low", "conf_high")],
    statistics = recorded,
    rows = summarize_rows(frame, list(
      fittedvalues = fitted(fit), resid_response = resid(fit, "response"),
      resid_pearson = resid(fit, "pearson"), resid_dev = resid(fit, "deviance")
    ))
  ))
}

write_reference(list(
  Logit = lapply(binary_cases, summarize_binary, "logit"),
  Probit = lapply(binary_cases, summarize_binary, "probit"),
  LinearML = lapply(linear_cases, summarize_linear),
  Bernoulli = lapply(bernoulli_cases, summarize_bernoulli)
), "models")
