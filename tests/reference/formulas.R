# R's least-squares fits of textbook formulas, for tests/formula/test_against_r.py.
source("tests/reference/common.R")
library(splines)

# `same = FALSE` marks a formula whose coefficients patsy codes or orders differently.
case <- function(data, formula, same = TRUE) list(data = data, formula = formula, same = same)

cases <- list(
  case("prestige", "prestige ~ education + log2(income) + type"),
  case("prestige", "prestige ~ ."),
  case("prestige", "log(prestige) ~ . - census - women"),
  case("prestige", "prestige ~ (. - census)^2"),
  case("prestige", "prestige ~ (education + log10(income) + women)^3"),
  case("prestige", "prestige ~ type * (education + sqrt(income))"),
  case("prestige", "prestige ~ education:women + income + education"),
  case("prestige", "prestige ~ type / education"),
  case("prestige", "prestige ~ type + education %in% type"),
  case("prestige", "prestige ~ 0 + type + education"),
  case("prestige", "prestige ~ -1 + education + type:income"),
  case("prestige", "prestige ~ education + I(education^2) + I(education^-0.5) - 1"),
  case("prestige", "prestige ~ relevel(type, ref = 'wc') + log1p(women)"),
  case("prestige", "prestige ~ relevel(type, 2) + exp(-women / 100)"),
  case("prestige", "prestige ~ I(type == 'prof') + abs(education - 11)"),
  case("prestige", "prestige ~ I(type %in% c('prof', 'wc')) + I(!women > 50)"),
  case("prestige", "prestige ~ I((income > 6000) & (type != 'bc')) + log(income, base = 3)"),
  case("prestige", "prestige ~ I((income > 6000) + (women > 20)) + I(2 * census %% 7)"),
  case("prestige", "prestige ~ ifelse(women > 50, 'many', 'few') + as.numeric(type)"),
  case("prestige", "prestige ~ pmin(education, 12) + pmax(education - 12, 0)"),
  case("prestige", "prestige ~ poly(education, 3) + poly(income, degree = 2)"),
  case("prestige", "prestige ~ poly(education, 2, raw = T) * type"),
  case("prestige", "prestige ~ poly(education, women, degree = 2)"),
  case("prestige", "prestige ~ bs(income, df = 6) + education"),
  case("prestige", "prestige ~ bs(education, knots = c(9, 12), degree = 1)"),
  case("prestige", "prestige ~ 0 + bs(education, 5, degree = 2, intercept = TRUE)"),
  case("prestige", "prestige ~ bs(women, df = 4, Boundary.knots = c(5, 90))"),
  case("prestige", "prestige ~ ns(income, df = 4) + ns(education, 2):type"),
  case("prestige", "prestige ~ ns(education, knots = c(9, 12), Boundary.knots = c(7, 15))"),
  case("prestige", "prestige ~ 0 + ns(education, df = 3, intercept = TRUE) + ns(women, 1)"),
  case("prestige", "prestige ~ scale(education) * scale(log(income))"),
  case("prestige", "prestige ~ scale(income, center = FALSE) + scale(women, scale = FALSE)"),
  case("prestige", "scale(prestige) ~ scale(education, center = 10, scale = 2)"),
  case("prestige", "I(prestige / 100) ~ education + offset(log(income) / 10)"),
  case("prestige", "prestige - women ~ cbind(education, income)"),
  case("prestige", "prestige^0.5 ~ cut(education, c(-Inf, 9, 12.5, Inf))"),
  case("airquality", "log(Ozone) ~ Solar.R + I(Solar.R^2) + `Wind` * Temp"),
  case("airquality", "Ozone ~ factor(Month) + sin(2 * pi * Day / 31)"),
  case("airquality", "Ozone ~ relevel(as.factor(Month), '7') + I(Day %/% 7)"),
  case("airquality", "Temp > 80 ~ I(Month %in% 6:8) + Wind"),
  case("birthwt", "bwt ~ factor(race, labels = c('white', 'black', 'other')) * smoke"),
  case("birthwt", "bwt ~ factor(race, levels = c(3, 1, 2)) + I(ptl > 0)"),
  case("birthwt", "bwt ~ cut(ftv, 3) + cut(age, seq(0, 80, by = 20), right = FALSE)"),
  case("birthwt", "bwt ~ cut(ftv, c(0, 1, 6), include.lowest = TRUE, labels = c('a', 'b'))"),
  case("birthwt", "bwt ~ interaction(race, smoke) + lwt"),
  case("mroz", "educ ~ ns(hours, df = 4) + age"),
  case("warpbreaks", "breaks ~ wool * tension"),
  case("warpbreaks", "breaks ~ wool / tension"),
  case("warpbreaks", "breaks ~ 0 + wool:tension"),
  case("warpbreaks", "breaks ~ C(wool, contr.sum) * C(tension, contr.helmert)"),
  case("warpbreaks", "breaks ~ wool + C(tension, contr.poly)"),
  case("warpbreaks", "breaks ~ wool:tension", same = FALSE),
  case("quine", "log(Days + 1) ~ Eth * Sex * Age - Eth:Sex:Age + Lrn"),
  case("esoph", "ncases ~ agegp + I(alcgp >= '80-119') + as.integer(tobgp)")
)

# New rows extrapolate these columns in both directions.
extrapolated <- c("education", "income", "women", "Wind", "lwt")

summarize_case <- function(case) {
  frame <- load_data(case$data)
  if (case$data == "prestige") frame <- na.omit(frame)
  fit <- suppressWarnings(lm(as.formula(case$formula), frame))
  new_data <- na.omit(frame)[c(2, 25, 50), ]
  for (name in intersect(extrapolated, names(new_data))) {
    new_data[[name]][c(1, 3)] <- range(frame[[name]]) * c(0.6, 1.3)
  }
  indices <- round(seq(1, nobs(fit), length.out = 4))
  c(case, list(
    nobs = nobs(fit), rank = fit$rank, rss = deviance(fit), coefficients = I(unname(coef(fit))),
    fitted = unname(fitted(fit))[indices],
    # R's factor() and cut() recompute their levels, so they need the training rows too.
    predicted = unname(tail(suppressWarnings(predict(fit, rbind(frame, new_data))), 3))
  ))
}

breaks <- c(-Inf, 0.12345, 1234.5, 1234.7, 1e6, Inf)
write_reference(
  list(fits = lapply(cases, summarize_case), cut_labels = levels(cut(1, breaks))), "formulas"
)
