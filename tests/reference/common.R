# Shared by the reference scripts. They run from the repository root, and begin with
# source("tests/reference/common.R").

# mlreg gives ordered factors treatment coding too.
options(contrasts = c("contr.treatment", "contr.treatment"))

# glm's default tolerance gives too few correct digits.
strict_control <- glm.control(epsilon = 1e-15, maxit = 200)

# The frame that tests.support.load(name) returns.
load_data <- function(name) {
  directories <- c("mlreg/datasets", "tests/data")
  paths <- file.path(directories, paste0(name, ".csv"))
  index <- match(TRUE, file.exists(paths))
  if (is.na(index)) stop("There is no data set called ", name)
  frame <- read.csv(paths[index], na.strings = "")
  factors <- jsonlite::fromJSON(file.path(directories[index], "factors.json"))[[name]]
  for (column in names(factors)) {
    encoding <- factors[[column]]
    frame[[column]] <- factor(frame[[column]], encoding$categories, ordered = encoding$ordered)
  }
  frame
}

# Writes what tests.support.reference(topic) returns, with 17 significant digits.
# A vector of length one becomes a number, unless it is wrapped in I(). A matrix becomes
# a list of rows. Vectors lose their names: as.list() keeps them.
write_reference <- function(results, topic) {
  text <- jsonlite::toJSON(results, auto_unbox = TRUE, digits = I(17), pretty = TRUE)
  writeLines(text, file.path("tests/reference", paste0(topic, ".json")))
}
