# Designs with more columns than rows.
source("tests/reference/common.R")

set.seed(1)
county <- rep(0:39, each = 5)
data <- data.frame(
  state = sprintf("s%d", county %/% 4), county = sprintf("c%02d", county),
  x = round(rnorm(200), 3)
)
data$level <- round(data$x + rnorm(200), 3)
data$count <- rnbinom(200, mu = 20 * exp(0.3 * data$x), size = 3)
# Every county has every outcome, so that no estimate is infinite.
data$grade <- as.vector(replicate(40, sample(c(1:3, sample(3, 2, TRUE)))))
data$passed <- as.integer(data$grade > 1)
data$censored <- pmax(data$level, -1)

describe <- function(fit, coefficients = coef(fit)) {
  list(coefficients = as.list(coefficients), loglike = as.numeric(logLik(fit)))
}
nested <- function(response) reformulate(c("x", "state/county"), response)
linear <- lm(nested("level"), data)
# These three do not pivot, so they get the equivalent design of full rank.
tobit <- AER::tobit(censored ~ x + county, left = -1, data = data)
ordered <- ordinal::clm(factor(grade) ~ x + county, data = data, gradTol = 1e-10)
multinomial <- nnet::multinom(grade ~ x + county, data, reltol = 1e-16, maxit = 5000, trace = FALSE)

# A table with two empty cells: 9 columns, 7 rows and rank 7.
cells <- expand.grid(a = c("a", "b", "c"), b = c("u", "v", "w"))[-c(5, 9), ]
cells$count <- c(12, 7, 30, 5, 18, 9, 21)

write_reference(list(
  data = as.list(data), df_resid = linear$df.residual,
  LinearML = describe(linear),
  Poisson = describe(glm(nested("count"), poisson, data, control = glm.control(1e-10))),
  Logit = describe(glm(nested("passed"), binomial, data, control = glm.control(1e-10))),
  NegativeBinomial = describe(MASS::glm.nb(nested("count"), data, control = glm.control(1e-10, 100))),
  Tobit = describe(tobit, coef(tobit)["x"]),
  OrderedLogit = describe(ordered, coef(ordered)["x"]),
  MNLogit = describe(multinomial, coef(multinomial)[, "x"]),
  cells = as.list(cells),
  saturated_poisson = describe(glm(count ~ a * b, poisson, cells)),
  saturated_binomial = describe(glm(cbind(count, 40 - count) ~ a * b, binomial, cells))
), "wide_designs")
