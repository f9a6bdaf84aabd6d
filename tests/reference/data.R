# Copies public data sets from R's packages to CSV files, with their factors' levels.
# Run from the repository root: Rscript tests/reference/data.R

bundled <- c(
  Affairs = "AER", bacteria = "MASS", birthwt = "MASS", esoph = "datasets",
  housing = "MASS", Insurance = "MASS", quine = "MASS", sex2 = "logistf",
  veteran = "survival", warpbreaks = "datasets"
)
test_only <- c(
  airquality = "datasets", Cowles = "carData", Prestige = "carData",
  SwissLabor = "AER", TitanicSurvival = "carData"
)

load_package_data <- function(name, package) {
  file <- if (package == "survival") "cancer" else name # It holds several sets.
  environment <- new.env()
  data(list = file, package = package, envir = environment)
  environment[[name]]
}

describe_factor <- function(column) {
  list(categories = levels(column), ordered = is.ordered(column))
}

copy_datasets <- function(packages, directory) {
  factors <- list()
  for (name in names(packages)) {
    frame <- load_package_data(name, packages[[name]])
    path <- file.path(directory, paste0(tolower(name), ".csv"))
    write.csv(frame, path, row.names = FALSE, quote = FALSE, na = "")
    columns <- Filter(is.factor, frame)
    if (length(columns)) factors[[tolower(name)]] <- lapply(columns, describe_factor)
  }
  jsonlite::write_json(
    factors, file.path(directory, "factors.json"), auto_unbox = TRUE, pretty = TRUE
  )
}

copy_datasets(bundled, "mlreg/datasets")
copy_datasets(test_only, "tests/data")
