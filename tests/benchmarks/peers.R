# Times one of R's implementations, as worker.py does for Python's. Reading is not timed.
arguments <- commandArgs(trailingOnly = TRUE)
get_path <- function(name) file.path(arguments[1], name)
job <- jsonlite::fromJSON(get_path("job.json"))

read_column <- function(name) {
  path <- get_path(paste0(name, ".column"))
  if (name %in% job$factor_names) readLines(path) else readBin(path, "double", job$row_count)
}
frame <- list2DF(sapply(readLines(get_path("columns")), read_column, simplify = FALSE))

bs <- splines::bs
formula <- as.formula(job$formula)
family <- switch(job$model,
  Logit = binomial(), Probit = binomial("probit"), Poisson = poisson(), LinearML = NULL
)
get_slopes <- function(table) list(values = table[job$numeric_names, 1], errors = table[job$numeric_names, 2])

fit_glm <- function() {
  if (is.null(family)) lm(formula, frame) else glm(formula, family, frame, weights = frame$w)
}

# Each function prepares, and returns the call to time.
implementations <- list(
  glm = function() function() get_slopes(coef(summary(fit_glm()))),
  fixest = function() {
    fixest::setFixest_nthreads(job$threads)
    extra <- if (is.null(job$extra)) "none" else job$extra
    terms <- c(job$numeric_names, if (extra == "spline") "bs(s, df = 6)")
    absorbed <- switch(extra, slopes = "g0[s]", cells = "g0^g1", paste(job$factor_names, collapse = "+"))
    text <- paste("y ~", paste(terms, collapse = "+"), if (nzchar(absorbed)) "|", absorbed)
    options <- list(as.formula(text), quote(frame), vcov = "iid", notes = FALSE)
    if (!is.null(frame$w)) options$weights <- ~w
    if (is.null(family)) return(function() get_slopes(do.call(fixest::feols, options)$coeftable))
    options <- c(options, list(family = family, ssc = fixest::ssc(K.adj = FALSE)))
    function() get_slopes(do.call(fixest::feglm, options)$coeftable)
  },
  drop1 = function() {
    fit <- glm(formula, family, frame)
    function() list(values = drop1(fit, test = "LRT")$LRT[-1])
  },
  profile = function() {
    fit <- glm(formula, family, frame)
    function() list(values = c(t(suppressMessages(confint(fit)))))
  }
)

is_linux <- Sys.info()[["sysname"]] == "Linux"
read_memory_bytes <- function(field) {
  1024 * as.numeric(gsub("\\D", "", grep(field, readLines("/proc/self/status"), value = TRUE)))
}
time_call <- function(call) {
  start <- Sys.time()
  output <- call()
  c(output, seconds = as.numeric(Sys.time() - start, units = "secs"))
}

call <- implementations[[arguments[2]]]()
invisible(gc())
if (is_linux) {
  cat("5", file = "/proc/self/clear_refs")
  before <- read_memory_bytes("VmRSS")
}
outcome <- time_call(call)
if (is_linux) outcome$memory <- read_memory_bytes("VmHWM") - before
times <- outcome$seconds
while (sum(times) < job$min_seconds ||
  (length(times) <= job$runs && sum(times) < job$max_seconds)) {
  times <- c(times, time_call(call)$seconds)
}
outcome[c("seconds", "runs")] <- list(min(times), length(times))
jsonlite::write_json(outcome, get_path("outcome.json"), auto_unbox = TRUE, digits = NA)
