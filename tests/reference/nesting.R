# Tests on a boundary and of proportional odds. Needs MASS, pscl and ordinal.
source("tests/reference/common.R")

quine <- load_data("quine")
negbin <- MASS::glm.nb(Days ~ Eth + Sex, quine, control = glm.control(1e-12, 200))
warpbreaks <- load_data("warpbreaks")
mild <- subset(warpbreaks, wool == "B" & tension == "H")
mild_negbin <- MASS::glm.nb(breaks ~ 1, mild, control = glm.control(1e-12, 200))

# odTest prints its result and returns nothing.
parse_od_test <- function(fit) {
  text <- grep("Test Statistic", capture.output(pscl::odTest(fit, digits = 12)), value = TRUE)
  values <- regmatches(text, gregexpr("[0-9]+\\.[0-9]+(e-[0-9]+)?", text))[[1]]
  list(statistic = as.numeric(values[1]), pvalue = as.numeric(values[2]))
}

joint <- 2 * c(logLik(negbin) - logLik(glm(Days ~ Eth, poisson, quine, control = strict_control)))

housing <- load_data("housing")
fit_clm <- function(formula, ...) {
  ordinal::clm(formula, data = housing, weights = Freq, control = list(gradTol = 1e-10), ...)
}
compare_clm <- function(small, large) {
  table <- anova(small, large)
  list(statistic = table$LR.stat[2], df = table$df[2], pvalue = table$`Pr(>Chisq)`[2])
}
proportional <- fit_clm(Sat ~ Infl + Type + Cont)
nominal_cont <- fit_clm(Sat ~ Infl + Type, nominal = ~Cont)
nominal_both <- fit_clm(Sat ~ Infl, nominal = ~ Cont + Type)

write_reference(list(
  quine = parse_od_test(negbin)["statistic"],
  mild = parse_od_test(mild_negbin),
  joint = list(
    statistic = joint,
    pvalue = mean(pchisq(joint, 1:2, lower.tail = FALSE))
  ),
  nominal_cont = compare_clm(proportional, nominal_cont),
  nominal_both = compare_clm(proportional, nominal_both),
  nominal_pair = compare_clm(nominal_cont, nominal_both)
), "nesting")
