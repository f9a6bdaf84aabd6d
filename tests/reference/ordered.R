# Ordered models whose columns are collinear only with the constant. Needs MASS.
source("tests/reference/common.R")

mroz <- load_data("mroz")
mroz$kids <- factor(pmin(mroz$kidsge6, 3))
mroz$g <- c("a", "b", "c", "d")[findInterval(mroz$educ, c(12, 13, 16)) + 1]
mroz$three <- 3

term_lists <- c("age + three + educ", "age + g + I(g <= 'c')", "age + I(100 - age) + educ")
results <- lapply(c(logit = "logistic", probit = "probit"), function(method) {
  sapply(term_lists, simplify = FALSE, function(terms) {
    fit <- suppressWarnings(MASS::polr(as.formula(paste("kids ~", terms)), mroz,
                                       method = method, control = list(reltol = 1e-16, maxit = 1000)))
    columns <- colnames(model.matrix(fit))[-1]
    list(params = unname(coef(fit)[columns]), cuts = unname(fit$zeta),
         llf = as.numeric(logLik(fit)), edf = fit$edf, linear = unname(fit$lp[1:5]))
  })
})

write_reference(results, "ordered")
