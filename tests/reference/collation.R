# The levels of factor() under ICU's English collation. Run in a UTF-8 locale.
source("tests/reference/common.R")
stopifnot(capabilities("ICU"), l10n_info()$`UTF-8`)
icuSetCollate(locale = "en_US")
set.seed(1)

sample_levels <- function(alphabet) {
  characters <- strsplit(alphabet, "")[[1]]
  draw_label <- function() paste(sample(characters, sample(4, 1), TRUE), collapse = "")
  levels(factor(c(characters, replicate(150, draw_label()))))
}

write_reference(list(
  ranges = levels(factor(c("10+", "<5", "5-9", ">=20", "≥30", "(0,5]", "[5,9)", "$5", "-1"))),
  ascii = sample_levels(intToUtf8(32:126)),
  separators = sample_levels("aAbB 1-_."),
  accents = sample_levels("eEéÉèêëaAäåæsSßoøöœ"),
  latin = sample_levels(intToUtf8(setdiff(c(65:90, 97:122, 161:382), c(173, 329)))),
  scripts = sample_levels("azαΑάβωаАеёЁийЙіїєяאبあアか가中文€≤–")
), "collation")
