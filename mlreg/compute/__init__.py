"""Design matrices in blocks of rows, and the parallel reductions over them."""
