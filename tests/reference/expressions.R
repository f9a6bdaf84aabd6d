# The values of fixed and random expressions on data with missing values, and fits of
# formulas in R's syntax.
source("tests/reference/common.R")
library(splines)
invisible(Sys.setlocale("LC_COLLATE", "C.UTF-8"))
icuSetCollate(locale = "en_US")
set.seed(20270107)

row_count <- 30
insert_missing <- function(values) replace(values, sample(row_count, 8), NA)
frame <- data.frame(
  y = round(rnorm(row_count), 3),
  x = insert_missing(round(rnorm(row_count), 2)),
  z = insert_missing(round(runif(row_count, 1, 4), 2)),
  k = insert_missing(sample(0:3, row_count, TRUE)),
  b = insert_missing(runif(row_count) < 0.5),
  g = insert_missing(sample(c("a", "B", "c"), row_count, TRUE)),
  u = round(runif(row_count, 0, 3), 2),
  h = rep(c("p", "q", "r"), 10)
)

expand_template <- function(templates, depth) {
  text <- sample(templates, 1)
  while (grepl("#N", text)) text <- sub("#N", draw_number(depth - 1), text)
  while (grepl("#C", text)) text <- sub("#C", draw_condition(depth - 1), text)
  text
}
draw_number <- function(depth) {
  if (depth <= 0) return(sample(c("x", "z", "k", "u"), 1))
  expand_template(c(
    "ifelse(#C, #N, #N)", "ifelse(#C, #N, 0)", "ifelse(#C, NA, #N)", "(#N + #N)",
    "(#N * #C)", "abs(#N)", "pmax(#N, #N, na.rm=TRUE)", "pmin(#N, #N)", "(#N * !#C)",
    "as.numeric(#C)", "pmin(#N, 1, na.rm=T)"
  ), depth)
}
draw_condition <- function(depth) {
  if (depth <= 0) {
    leaves <- c("b", "(g == 'a')", "(g < 'b')", "(g %in% c('a', 'c'))", "is.na(g)", "is.na(b)")
    return(sample(leaves, 1))
  }
  expand_template(c(
    "(#C & #C)", "(#C | #C)", "(!#C)", "(#N > 1)", "(#N <= #N)", "(#N %in% c(0, 1))",
    "(#N %in% c(2, NA))", "is.na(#N)", "ifelse(#C, #C, #C)", "(#C & #C | b)"
  ), depth)
}
evaluate_expressions <- function(texts) {
  texts <- unique(texts)
  setNames(lapply(texts, function(text) as.numeric(eval(str2lang(text), frame))), texts)
}

fixed <- c(
  "ifelse(k == 1, z, 0)", "(TRUE | b)", "(F & b)", "(x %in% 1)", "(u %in% 1:2^2 + k)",
  "(k %in% -3:-1 + u)", "(k %in% (1 + 0):(4 / 2))", "((k %in% (2 * 0:1)) + u)",
  "(u * !b)", "(u * T + F)", "ifelse(x > 0, log(x), 0)",
  "ifelse(x > 0, log(x) > 0, FALSE)", "(ifelse(x > 0, log(x), 0) > 0)",
  "((x > 0) & (log(x) > -1))", "ifelse(is.na(x), mean(x, na.rm=TRUE), x)",
  "ifelse(is.na(x), 0, scale(x))", "ifelse(is.na(z), median(z, na.rm=T), z)",
  "ifelse(k == 3, NA_real_, k)", "ifelse(is.na(g), 'none', g) == 'none'",
  "(h < g)", "('b' >= g)", "(k == '2')", "(b == 'TRUE')", "round(u, 1)", "round(u * 100, -1)"
)

formulas <- c(
  "y ~ 0 + C(factor(h), contr.sum)", "y ~ C(factor(h), contr.sum(3))",
  "y ~ C(factor(h), contr.treatment(3, base=2))", "y ~ C(factor(h), contr.helmert(3))",
  "y ~ u:C(factor(h), contr.sum)", "y ~ splines::ns(u, 3)", "y ~ as.character(k)",
  "y ~ ifelse(k == 1, z, 0) + u", "y ~ is.na(x) + ifelse(is.na(x), 0, x)",
  "y ~ ifelse(is.na(g), 'none', g)", "y ~ ifelse(g == 'a', NA, g)", "y ~ I(b & (x > 0))",
  "ifelse(is.na(z), 0, z) ~ u", "y ~ u + offset(ifelse(b, z, 0))"
)
summarize_fit <- function(model) list(coefficients = I(unname(coef(model))), nobs = nobs(model))

decimals <- c(0.15, 0.25, 0.35, 0.45, 0.65, 2.5, -0.15, 1e15 + 0.5, (0:400) / 200 + 0.005)
write_reference(list(
  frame = frame,
  numbers = evaluate_expressions(c(fixed, replicate(70, draw_number(3)))),
  conditions = evaluate_expressions(replicate(50, draw_condition(3))),
  fits = sapply(formulas, function(text) summarize_fit(lm(as.formula(text), frame)), simplify = FALSE),
  weighted = summarize_fit(lm(y ~ u, frame, weights = 1 / z, offset = log(u + 1))),
  rounding = list(x = decimals, digits = lapply(-1:3, function(d) round(decimals, d)))
), "expressions")
